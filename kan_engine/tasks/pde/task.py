"""The task of solving a PDE."""

import torch

from kan_engine.models.pde import PdeModel
from kan_engine.spec.pde import PdeTask
from kan_engine.tasks.base import Job, Task
from kan_engine.tasks.pde.measurements import MeasuredValues
from kan_engine.tasks.pde.problem import PdeProblem
from kan_engine.tasks.pde.report import build_model
from kan_engine.tasks.pde.trial import TrainingContext
from kan_engine.tasks.pde.windows import solve_windows


class PdeTaskRunner(Task):
    spec_classes = (PdeTask,)
    model_class = PdeModel

    @torch.no_grad()
    def fit_model(self, job: Job) -> PdeModel:
        task = job.spec.task
        assert isinstance(task, PdeTask)
        problem, measured = PdeProblem(task, job.device), None
        if task.measured:
            measured = MeasuredValues.from_frame(problem, job.frame, job.spec.training.loss)
        context = TrainingContext(job, problem, measured)
        return build_model(context, solve_windows(context))
