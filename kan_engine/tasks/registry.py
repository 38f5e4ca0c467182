"""The task for each `kind` of task spec."""

from kan_engine.models.loading import MODEL_CLASSES
from kan_engine.spec.card import ModelCard
from kan_engine.spec.run import RunSpec
from kan_engine.spec.task import TASK_SPECS, get_task_kind
from kan_engine.tasks.base import Task
from kan_engine.tasks.ode.task import OdeTaskRunner
from kan_engine.tasks.operator.task import OperatorTaskRunner
from kan_engine.tasks.pde.task import PdeTaskRunner
from kan_engine.tasks.table.task import TableTaskRunner

TASKS: dict[str, Task] = {}


def register_task(task: Task) -> None:
    """Make `fit` accept the task's specs, and `load_model` open its models, in this process."""
    spec_classes = {get_task_kind(spec_class): spec_class for spec_class in task.spec_classes}
    TASKS.update(dict.fromkeys(spec_classes, task))
    MODEL_CLASSES[task.model_class.kind] = task.model_class
    if not spec_classes.items() <= TASK_SPECS.items():
        TASK_SPECS.update(spec_classes)
        for document_class in (RunSpec, ModelCard):
            document_class.model_rebuild(force=True)


register_task(TableTaskRunner())
register_task(OdeTaskRunner())
register_task(OperatorTaskRunner())
register_task(PdeTaskRunner())
