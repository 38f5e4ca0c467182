"""A compact record of the rows that a model was fitted to, to detect leakage in a later run."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kan_engine.data.splits import hash_rows
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.training import Marked, SplitSpec

MAX_HASHED_COLUMNS = 32
SKETCH_SIZE = 64
"""Detects with 95% probability an overlap of a twentieth of the rows."""


class FittedRows(NamedTuple):
    """One dataset and split that a model, or one of its ancestors, was trained on."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    digest: int
    """A hash of the output columns in row order. It identifies the dataset."""
    sketch: tuple[int, ...]
    """The smallest hashes of whole rows (a bottom-k sketch). They identify shared rows."""
    split: SplitSpec
    unfitted_parts: tuple[str, ...]
    """Those of "validation" and "test" that no weights were fitted to."""

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        columns: Sequence[ModelColumn],
        split: SplitSpec,
        unfitted_parts: tuple[str, ...],
    ) -> Self:
        is_output = {column.name: column.role in ("target", "state") for column in columns}
        outputs = tuple(name for name in is_output if is_output[name])[:MAX_HASHED_COLUMNS]
        inputs = tuple(name for name in is_output if not is_output[name])[:MAX_HASHED_COLUMNS]
        sketch = np.unique(_hash_whole_rows(frame, (*outputs, *inputs)))[:SKETCH_SIZE]
        digest = _compute_digest(frame, outputs)
        return cls(outputs, inputs, digest, tuple(sketch.tolist()), split, unfitted_parts)

    def includes_part(self, frame: pd.DataFrame, split: SplitSpec, part: str) -> bool:
        """Return whether rows of the `part` that `split` holds out of `frame` may be fitted."""
        if part in self.unfitted_parts and self._has_same_part(frame, split, part):
            return False
        lacks_column = any(name not in frame for name in (*self.outputs, *self.inputs))
        return lacks_column or self.shares_rows(frame)

    def shares_rows(self, frame: pd.DataFrame) -> bool:
        """Return whether `frame` has all the recorded columns, and a row that is in the sketch."""
        names = (*self.outputs, *self.inputs)
        if any(name not in frame for name in names):
            return False
        return bool(np.isin(_hash_whole_rows(frame, names), self.sketch).any())

    def is_same_dataset(self, frame: pd.DataFrame) -> bool:
        """Return whether `frame` has the recorded output columns, in the same row order."""
        has_outputs = all(name in frame for name in self.outputs)
        return has_outputs and self.digest == _compute_digest(frame, self.outputs)

    def _has_same_part(self, frame: pd.DataFrame, split: SplitSpec, part: str) -> bool:
        own, split = self.split.freeze_defaults(), split.freeze_defaults()
        if part == "test":
            if isinstance(split.test, Marked):
                return split.test == own.test
            split = split.model_copy(update={"validation": own.validation})
        return split == own and self.is_same_dataset(frame)


def _hash_whole_rows(frame: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Keep 48 bits, which JSON represents exactly."""
    return (hash_rows(frame, names) >> np.uint64(16)).astype(np.int64)


def _compute_digest(frame: pd.DataFrame, names: Sequence[str]) -> int:
    return zlib.crc32(hash_rows(frame, names).tobytes())
