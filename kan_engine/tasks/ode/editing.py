"""Edit and retrain an ODE model."""

import math

import numpy as np
from torch import Tensor

from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.networks.network import Network
from kan_engine.optim.objective import Penalty
from kan_engine.tasks.base import Job
from kan_engine.tasks.editing import edit_network
from kan_engine.tasks.ode import report as ode_report
from kan_engine.tasks.ode.refit import Refitter

DEFAULT_STEPS = 100


class OdeEditTrainer:
    """Trains the network and the known terms by shooting, and scores in open loop."""

    def __init__(self, refitter: Refitter) -> None:
        self.refitter, self.fit_state, self.x = refitter, refitter.base_state, refitter.x
        # A rate's error builds up over a segment: one interval of exact data, or a few of noisy.
        horizon = float(np.median(self.fit_state.data.durations)) * (
            1 if self.fit_state.is_noise_free else 4
        )
        self.penalty_scale = min(horizon, 1.0) ** 2

    def train_network(
        self, network: Network, steps: int | None, stage: str, penalty: Penalty | None
    ) -> Tensor:
        fit = self.refitter.with_network(network, self.fit_state)
        self.fit_state = self.refitter.train_state(
            fit, steps=steps or DEFAULT_STEPS, stage=stage, penalty=penalty
        )
        return self.fit_state.field.weights[: self.fit_state.field.network_weight_count]

    def compute_error(self, network: Network) -> float:
        return math.sqrt(
            self.refitter.compute_mse(self.refitter.with_network(network, self.fit_state))
        )


def edit_ode_model(job: Job, parent: OdeModel) -> tuple[Model, list[str]]:
    refitter, [network] = Refitter(job, parent), parent.describe_structure().networks
    editor = edit_network(job, network, OdeEditTrainer(refitter))
    assert isinstance(editor.trainer, OdeEditTrainer)
    fit = refitter.with_network(editor.network.build_network(), editor.trainer.fit_state)
    return ode_report.build_ode_model(refitter.problem, fit), editor.notices
