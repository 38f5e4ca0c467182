"""What a run's stages share: the budget, the step count, reports, cancellation and checkpoints."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from kan_engine.archive import State
from kan_engine.optim.journal import Journal
from kan_engine.spec.metrics import StepMetrics, StopReason, finite_or_none


@dataclass
class StepCounter:
    """One thread's step count and limits."""

    step: int = 0
    last_step: float = math.inf
    deadline: float = math.inf


@dataclass
class Branch(StepCounter):
    """The counter of a call in a pool thread. The run's own thread later applies its `updates`."""

    updates: SimpleQueue[Callable[[], object] | None] = field(default_factory=SimpleQueue)
    """None ends the queue."""
    is_canceled: bool = False


class Progress:
    """Pass one to `fit` to watch, cancel or resume a run.

    `on_checkpoint` gets bytes that a later `resume` takes. A resumed run reports no step up to
    the checkpoint again, and goes on as the first attempt would have.
    `canceled` may be called from any thread, and the other callbacks only from that of `fit`.
    """

    def __init__(
        self,
        on_step: Callable[[StepMetrics], None] | None = None,
        canceled: Callable[[], bool] | None = None,
        on_checkpoint: Callable[[bytes], None] | None = None,
        checkpoint_seconds: float = 30.0,
        resume: bytes | None = None,
    ) -> None:
        self.journal = Journal(resume, is_recording=on_checkpoint is not None)
        self._on_step = on_step
        self._canceled = canceled
        self._on_checkpoint = on_checkpoint
        self._checkpoint_seconds = checkpoint_seconds
        self._start_time = self._last_checkpoint_time = time.monotonic()
        self._main_counter = StepCounter()
        self._thread_state = threading.local()

    @property
    def step(self) -> int:
        return self._counter.step

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def steps_left(self) -> float:
        return self._counter.last_step - self.step

    @property
    def seconds_left(self) -> float:
        return self._counter.deadline - self.seconds

    @property
    def stop_reason(self) -> StopReason | None:
        """Why no more work should start, if so. Check it between stages and in long searches."""
        branch = self._branch
        if (branch and branch.is_canceled) or (self._canceled and self._canceled()):
            return "canceled"
        if self.steps_left <= 0:
            return "max_steps"
        return "max_seconds" if self.seconds_left <= 0 else None

    @contextmanager
    def limit_budget(
        self, steps: float | None = None, seconds: float | None = None
    ) -> Iterator[None]:
        """Limit the enclosed work to this many steps and seconds."""
        counter = self._counter
        outer_limits = counter.last_step, counter.deadline
        if steps is not None:
            counter.last_step = min(counter.last_step, self.step + steps)
        if seconds is not None:
            counter.deadline = min(counter.deadline, self.seconds + seconds)
        try:
            yield
        finally:
            counter.last_step, counter.deadline = outer_limits

    @contextmanager
    def limit_fraction(self, fraction: float) -> Iterator[None]:
        """Limit the enclosed work to a fraction of the remaining steps and seconds."""
        with self.limit_budget(fraction * self.steps_left, fraction * self.seconds_left):
            yield

    def report_step(self, stage: str, loss: float, validation_loss: float | None = None) -> None:
        """Count a step."""
        self._counter.step += 1
        if branch := self._branch:
            branch.updates.put(partial(self.report_step, stage, loss, validation_loss))
        elif self._on_step:
            self._on_step(
                StepMetrics(
                    step=self.step,
                    stage=stage,
                    seconds=self.seconds,
                    train_loss=finite_or_none(loss),
                    held_out_loss=finite_or_none(validation_loss),
                )
            )

    def restore_stage_state(self, signature: int) -> State | None:
        """Return the next stage's checkpointed state, and advance the step count and the clock."""
        if branch := self._branch:
            branch.updates.put(partial(self.journal.open_stage, signature))
            return None
        entry = self.journal.open_stage(signature)
        if entry is None:
            return None
        self._counter.step = entry["step"]
        self._start_time = min(self._start_time, time.monotonic() - entry["seconds"])
        return entry["state"]

    def record_stage_state(self, state: State) -> None:
        """Record the current stage's state, and save a checkpoint if one is due."""
        if branch := self._branch:
            # The state of an unfinished stage would change before the update is applied.
            if state["stop_reason"]:
                branch.updates.put(partial(self.record_stage_state, state))
            return
        self.journal.write_entry({"step": self.step, "seconds": self.seconds, "state": state})
        if (
            self._on_checkpoint
            and time.monotonic() - self._last_checkpoint_time >= self._checkpoint_seconds
        ):
            self._on_checkpoint(self.journal.to_bytes())
            self._last_checkpoint_time = time.monotonic()

    def create_branch(self) -> Branch:
        return Branch(self.step, self._counter.last_step, self._counter.deadline)

    def run_in_branch[Result](self, branch: Branch, call: Callable[[], Result]) -> Result:
        """Run `call` in this pool thread, with its steps and stages queued in `branch`."""
        self._thread_state.branch = branch
        try:
            return call()
        finally:
            self._thread_state.branch = None
            branch.updates.put(None)

    @property
    def _branch(self) -> Branch | None:
        return getattr(self._thread_state, "branch", None)

    @property
    def _counter(self) -> StepCounter:
        return self._branch or self._main_counter
