"""Further work on a trained ODE model: with an edited network, or with a formula in its place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from kan_engine.dynamics.prior import FieldPrior
from kan_engine.dynamics.trainer import FitState, ShootingStage
from kan_engine.models.ode import OdeModel
from kan_engine.networks.function import Function
from kan_engine.networks.vector_field import VectorField
from kan_engine.optim.objective import Penalty
from kan_engine.spec.expression import Expression
from kan_engine.tasks.base import Job
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.report import build_ode_model
from kan_engine.tasks.ode.shooting_schedule import polish_fit


class Refitter:
    """A job's trajectories in a model's own scaling, with the model's estimates of the states."""

    def __init__(self, job: Job, model: OdeModel) -> None:
        self.problem = OdeProblem(job, model)
        self.base_state = self.problem.restore_fit(model)
        """The unchanged model."""

    @cached_property
    def x(self) -> Tensor:
        """The network's scaled inputs along the training samples."""
        return self.problem.field_layout.gather_inputs(self.base_state.points)

    def with_network(self, network: Function, fit: FitState | None = None) -> FitState:
        """With any function of `x` for the network. The known terms stay."""
        fit = fit or self.base_state
        return self._with_field(fit, fit.field.with_network(network))

    def with_formula(self, rates: Sequence[Expression]) -> FitState:
        """With one expression, in the user's units, for the whole rate of each state."""
        return self._with_field(
            self.base_state, self.problem.build_field(None, rates, self.base_state.points)
        )

    def train_state(
        self,
        fit: FitState,
        *,
        steps: int = 15,
        stage: str = "refit",
        penalty: Penalty | None = None,
    ) -> FitState:
        """Shoot from the fit's weights, and return the last ones.

        `penalty` is on `fit.field.weights`, and adds to the MSE of scaled states.
        """
        shooting_stages = [
            ShootingStage(2, 3.0, -(-steps // 3)),
            ShootingStage(8, 20.0, steps - steps // 3),
        ]
        for shooting_stage in (
            [ShootingStage(1, None, steps)] if self.base_state.is_noise_free else shooting_stages
        ):
            fit = self.problem.trainer.run_shooting_stage(
                fit, shooting_stage, stage_name=stage, penalty=penalty, update_hyperparameters=False
            )
        return fit

    def compute_mse(self, fit: FitState) -> float:
        """Return the open-loop MSE, in scaled units. It is always finite."""
        return self.problem.compute_mse(fit)

    def build_model(self, fit: FitState) -> OdeModel:
        """Score the fit, polish it if the job asks for that, and make the model."""
        problem = self.problem
        return build_ode_model(
            problem, fit, polish_fit(problem, fit) if problem.should_polish else None
        )

    def _with_field(self, fit: FitState, field: VectorField) -> FitState:
        prior = FieldPrior.from_field(field)
        return replace(
            fit,
            field=field,
            prior=prior,
            covariance=None,
            effective_parameter_count=0.0,
            loss=np.nan,
        )
