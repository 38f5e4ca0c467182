"""The operator task."""

from kan_engine.models.base import Model
from kan_engine.models.operator import OperatorModel
from kan_engine.spec.operator import OperatorTask
from kan_engine.tasks.base import Job, Task
from kan_engine.tasks.operator.dataset import OperatorDataset
from kan_engine.tasks.operator.report import build_model
from kan_engine.tasks.operator.search import OperatorSearch


class OperatorTaskRunner(Task):
    spec_classes = (OperatorTask,)
    model_class = OperatorModel

    def fit_model(self, job: Job) -> Model:
        task = job.spec.task
        assert isinstance(task, OperatorTask)
        encoding = job.parent.encoding if isinstance(job.parent, OperatorModel) else None
        search = OperatorSearch(
            job, OperatorDataset.read(job.frame, task, job.spec.split, encoding)
        )
        selected = search.select_candidate()
        can_polish = search.should_polish and not job.progress.stop_reason
        return build_model(
            search, selected, search.polish_candidate(selected) if can_polish else selected
        )
