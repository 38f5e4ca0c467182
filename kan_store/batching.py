"""Which runs can train together as one batch. This is decided from their rows alone."""

from kan_engine.spec.tables import TableTask
from kan_store.tables import Run


def is_batchable(run: Run) -> bool:
    """Whether `run` is a comparison's seed that trains a given network by Levenberg-Marquardt.

    A run that has crashed trains alone, so that it cannot interrupt its siblings again. Formula
    searches and ODE rollouts are not batched: a batch of them would run one member at a time,
    occupy the slot for the sum of their durations, and use up each other's `max_seconds`.
    """
    spec = run.spec
    return (
        run.comparison_id is not None
        and run.crashes == 0
        and bool(spec.network and spec.network.layers)
        and spec.training.optimizer == "lm"  # A comparison resolves "auto" when it is submitted.
        and isinstance(spec.task, TableTask)
        and not (spec.formula or spec.edits)
    )


def can_share_batch(first: Run, second: Run) -> bool:
    """Whether both runs are batchable and differ only in their seeds."""
    return (
        is_batchable(first)
        and is_batchable(second)
        and first.comparison_id == second.comparison_id
        and first.dataset_id == second.dataset_id
        and first.parent_model_id == second.parent_model_id
        and first.spec == second.spec.model_copy(update={"seed": first.spec.seed})
    )
