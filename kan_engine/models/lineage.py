"""Withhold the held-out scores that come from rows which a model's ancestors fitted."""

import pandas as pd

from kan_engine.models.base import Model
from kan_engine.models.provenance import FittedRows
from kan_engine.spec.training import SplitSpec

MAX_PROVENANCE_LENGTH = 8
LEAKAGE_NOTICE = (
    "The parent model was fitted to rows that this run holds out, so there is no held-out score. "
    'For a score, set "split.test" from the first run on, or continue on new rows.'
)


def record_lineage(
    model: Model, parent: Model | None, frame: pd.DataFrame, split: SplitSpec
) -> Model:
    """Return `model` with its provenance, and without a score from rows that `parent` fitted."""
    metrics = model.card.metrics
    unseen_parts = [
        part
        for part in ("validation", "test")
        if not (parent and has_fitted_part(parent, frame, split, part))
    ]
    if metrics.held_out_from and metrics.held_out_from not in unseen_parts:
        withheld = metrics.model_copy(update={"held_out": None, "held_out_from": None})
        model = model.with_card(metrics=withheld).with_notices(LEAKAGE_NOTICE)
    unfitted_parts = tuple(part for part in unseen_parts if part == "test" or not metrics.polished)
    own = FittedRows.from_frame(frame, model.card.columns, split, unfitted_parts)
    # A record of the same dataset is redundant, since `unfitted_parts` accounts for it.
    earlier = [each for each in (parent.provenance if parent else ()) if each.digest != own.digest]
    model = model.with_card()
    model.provenance = (*earlier, own)[-MAX_PROVENANCE_LENGTH:]
    return model


def has_fitted_part(parent: Model, frame: pd.DataFrame, split: SplitSpec, part: str) -> bool:
    """Return whether `parent` may have fitted the "validation" or "test" rows of `split`."""
    if parent.provenance:
        return any(each.includes_part(frame, split, part) for each in parent.provenance)
    # Format 1 records no rows, so the run is assumed to repeat the parent's dataset and split.
    if part == "test":
        return parent.card.metrics.held_out_from != "test"
    return parent.card.metrics.polished or parent.validation_leaked
