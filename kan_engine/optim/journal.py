"""Checkpoints for any sequence of training stages.

A run is deterministic, so it resumes by running again from the top: each stage that the journal
holds returns its recorded state at once. No task needs checkpoint code of its own.
"""

import hashlib
from functools import cache
from pathlib import Path

from kan_engine.archive import State, pack_state, unpack_state


class Journal:
    def __init__(self, checkpoint_bytes: bytes | None, is_recording: bool) -> None:
        checkpoint = unpack_state(checkpoint_bytes) if checkpoint_bytes else {}
        is_current = checkpoint and checkpoint.get("version") == compute_checkpoint_version()
        self._entries: list[State] = checkpoint["stages"] if is_current else []
        self._is_recording = is_recording
        self._stage_index = -1
        self._signature = 0

    @property
    def is_replaying(self) -> bool:
        """Whether the next stage has an entry."""
        return self._stage_index + 1 < len(self._entries)

    def open_stage(self, signature: int) -> State | None:
        """Move to the next stage, and return its entry if it is the stage that was recorded."""
        self._stage_index += 1
        self._signature = signature
        recorded = self._entries[self._stage_index : self._stage_index + 1]
        if recorded and recorded[0]["signature"] == signature:
            return recorded[0]
        # A deadline or another machine's rounding has changed the run, so later entries are stale.
        del self._entries[self._stage_index :]
        return None

    def write_entry(self, entry: State) -> None:
        if self._is_recording:
            self._entries[self._stage_index : self._stage_index + 1] = [
                entry | {"signature": self._signature}
            ]

    def to_bytes(self) -> bytes:
        return pack_state({"version": compute_checkpoint_version(), "stages": self._entries})


@cache
def compute_checkpoint_version() -> str:
    """Return a hash of the engine's source.

    Replay needs the code that wrote the journal: any other version may store other fields or run
    other stages. A run whose checkpoint has another version restarts from its first step.
    """
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
