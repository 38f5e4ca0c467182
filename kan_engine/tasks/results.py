"""The checks that every run's models pass before they are returned."""

from kan_engine.models.base import Model
from kan_engine.models.lineage import record_lineage
from kan_engine.spec.base import InputError
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.tables import TableTask
from kan_engine.tasks.base import Fitted, Job


def finalize_models(job: Job, fitted: Fitted) -> Fitted:
    """Record each model's lineage. Raises `InputError` if the recommended one is unusable."""
    if isinstance(job.spec.task, PdeTask):
        return fitted  # Its scores come from fresh points, which no ancestor has fitted.
    is_table = isinstance(job.spec.task, TableTask)
    if is_table and job.progress.stop_reason != "canceled":
        _check_usable(job, fitted.model)
    finalized: dict[int, Model] = {}
    for model in fitted:
        if model and id(model) not in finalized:
            # A table's formula is fitted to the data alone, unless edits made it of the parent.
            is_independent = is_table and model is fitted.formula_model and not job.spec.edits
            parent = None if is_independent else job.parent
            finalized[id(model)] = record_lineage(model, parent, job.frame, job.spec.split)
    return Fitted._make(model and finalized[id(model)] for model in fitted)


def _check_usable(job: Job, model: Model) -> None:
    metrics, is_new_network = model.card.metrics, not (job.parent or model.card.formula)
    learned_nothing = metrics.train.r2 is not None and metrics.train.r2 <= 0
    if is_new_network and not metrics.steps and metrics.stop_reason == "max_seconds":
        detail = 'The time limit passed before the first step. Raise "training.max_seconds".'
    elif metrics.stop_reason == "diverged" and learned_nothing:
        detail = (
            "Training diverged before the model did better than the mean. "
            'Lower "training.learning_rate", or leave it out.'
        )
    elif metrics.train.mae is None and metrics.train.log_loss is None:
        detail = (
            "The model's predictions are not finite on its training rows. Check the columns for "
            'extreme values, and leave "network" and "training" at their defaults.'
        )
    else:
        return
    raise InputError("no_usable_model", detail)
