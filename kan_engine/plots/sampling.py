"""Read a bounded sample of a dataset for plotting, and mark its held-out rows and outliers."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kan_engine.data.sources import Source, check_columns, count_rows, list_columns, read_rows
from kan_engine.models.base import Model
from kan_engine.plots.outliers import list_outlier_rows
from kan_engine.spec.card import ModelCard
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.run import RunSpec
from kan_engine.spec.tables import TableTask
from kan_engine.spec.training import SplitSpec
from kan_engine.tasks.table.dataset import compute_split, subsample_rows
from kan_engine.validation.residuals import (
    complete_trajectory_frame,
    list_noise_columns,
    select_columns,
)

MAX_SAMPLED_ROWS = 2_000
MAX_REPLAYED_CELLS = 500_000
NO_SPLIT = SplitSpec(validation=0)
_HELD_OUT_GROUP = "Held-out rows"


class Sample(NamedTuple):
    frame: pd.DataFrame
    total_rows: int
    """The row count before sampling."""
    groups: dict[str, NDArray[np.bool_]]
    """Named masks of the frame's rows."""
    caption: str
    outlier_masks: dict[str, NDArray[np.bool_]]
    """By target. Empty for a dataset other than the model's own."""

    @property
    def is_held_out(self) -> NDArray[np.bool_]:
        return self.groups.get(_HELD_OUT_GROUP, np.zeros(len(self.frame), bool))

    def get_outlier_mask(self, target: str) -> NDArray[np.bool_]:
        return self.outlier_masks.get(target, np.zeros(len(self.frame), bool))


class Recording(NamedTuple):
    frame: pd.DataFrame
    split: SplitSpec
    caption: str
    is_training_data: bool = False
    has_sigma: bool = False
    """Whether the task's columns of standard deviations are in the dataset."""


def find_training_split(model: Model, source: Source) -> SplitSpec | None:
    """Return the model's split if `source` is the dataset that it was last trained on."""
    if not model.provenance:
        return None
    fitted, names = model.provenance[-1], set(list_columns(source))
    required = RunSpec(task=model.card.task, split=fitted.split).columns
    if not fitted.outputs or not names.issuperset((*required, *fitted.outputs)):
        return None
    return fitted.split if fitted.is_same_dataset(read_rows(source, fitted.outputs)) else None


def sample_table(source: Source, card: ModelCard, split: SplitSpec | None) -> Sample:
    """A random sample of the rows. `split` is the model's, if this is its own dataset."""
    names = select_columns(card, source)
    partitions = {"Training rows" if split else "Rows": np.arange(count_rows(source))}
    if isinstance(card.task, TableTask) and (held_out_split := _get_held_out_split(card, split)):
        # Only the columns that decide the split are read whole.
        spec = RunSpec(task=card.task, split=held_out_split)
        if held_out_split.group or not held_out_split.auto_group:
            spec = spec.model_copy(update={"task": card.task.model_copy(update={"inputs": ()})})
        parts = compute_split(read_rows(source, spec.columns), spec)
        partitions = {"Training rows": parts.train, _HELD_OUT_GROUP: np.concatenate(parts[1:])}
    rows = np.sort(np.concatenate(list(partitions.values())))
    sampled, outlier_masks = subsample_rows(rows, MAX_SAMPLED_ROWS), {}
    if split:
        sampled = np.union1d(sampled, np.intersect1d(list_outlier_rows(card), rows))
        outlier_masks = {n: np.isin(sampled, list_outlier_rows(card, n)) for n in card.likelihoods}
    groups = {
        name: mask
        for name, indices in partitions.items()
        if (mask := np.isin(sampled, indices)).any()
    }
    frame = read_rows(source, names, sampled)
    return Sample(frame, len(rows), groups, _build_caption(card, split), outlier_masks)


def read_recording(source: Source, card: ModelCard, split: SplitSpec | None) -> Recording:
    """The whole of a dataset of trajectories, or the first rows of a large one."""
    assert isinstance(card.task, OdeTask)
    held_out_split = _get_held_out_split(card, split) or NO_SPLIT
    absent = set(list_noise_columns(card.task)).difference(list_columns(source))
    names = [n for n in RunSpec(task=card.task, split=held_out_split).columns if n not in absent]
    check_columns(source, names)
    rows, max_rows = count_rows(source), MAX_REPLAYED_CELLS // len(names)
    frame = read_rows(source, names, np.arange(min(rows, max_rows)))
    frame = complete_trajectory_frame(card.task, frame)
    caption = _build_caption(card, split)
    if rows > max_rows:
        held_out_split, caption = NO_SPLIT, f"Drawn from the first {max_rows:,} of {rows:,} rows."
    has_sigma = absent.isdisjoint(card.task.sigma.values())
    return Recording(frame, held_out_split, caption, split is not None, has_sigma)


def _get_held_out_split(card: ModelCard, split: SplitSpec | None) -> SplitSpec | None:
    """Return `split` without its validation rows if the final weights were trained on them."""
    if split and card.metrics.polished:
        split = split.model_copy(update={"validation": 0.0})
    return split if split and (split.validation or split.test) else None


def _build_caption(card: ModelCard, split: SplitSpec | None) -> str:
    if split and card.metrics.held_out and not _get_held_out_split(card, split):
        return "After it was scored, the model trained on its held-out rows too."
    return ""
