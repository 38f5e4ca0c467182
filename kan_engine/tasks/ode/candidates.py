"""The networks that are tried when a run names none, in the order in which they are tried."""

from enum import Enum
from typing import NamedTuple

from kan_engine.dynamics.prior import SmoothnessFactors
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.network import AddSpec, LayerSpec, MultSpec, NetworkSpec
from kan_engine.tasks.ode.initialization import NetworkConfig

MAX_DIRECT_STATES = 8
"""With more states than this, a network reads them through this many hidden nodes."""
PRODUCT_NODE_COUNT = 3
QUADRATIC_SMOOTHNESS = (100.0, 1e4)
"""Linear edges make a layer of products a quadratic field, as most laws of motion are."""
WEAK_SMOOTHNESS = (0.3, 0.3)
RESTART_COUNT = 4


class TrainingStrategy(Enum):
    """How a candidate is trained."""

    GRADIENT_MATCHING = "from the derivatives of the smoothed measurements"
    NOISE_FREE = "as if the measurements were exact: fast motion between samples looks like noise"
    REGULARIZATION_PATH = "from the best linear model, with a cross-validated prior strength"


class Candidate(NamedTuple):
    config: NetworkConfig
    strategy: TrainingStrategy

    @property
    def uses_regularization_path(self) -> bool:
        return self.strategy is TrainingStrategy.REGULARIZATION_PATH


def list_candidates(task: OdeTask, requested: NetworkSpec | None, seed: int) -> list[Candidate]:
    """A requested network is the only candidate. One without layers supplies only settings."""
    inputs, outputs = task.get_network_shape()
    if not outputs or (requested and requested.layers):
        return [
            Candidate(
                NetworkConfig(requested if outputs else None, seed=seed),
                TrainingStrategy.GRADIENT_MATCHING,
            )
        ]
    settings = requested.model_dump(exclude_defaults=True) if requested else {"basis": "bspline"}

    def build_spec(grid: int, *hidden: LayerSpec) -> NetworkSpec:
        layers = {"layers": (*hidden, AddSpec())}
        return NetworkSpec.model_validate({"grid": grid} | settings | layers)

    candidates: list[Candidate] = []

    def add_candidate(
        spec: NetworkSpec,
        smoothness: SmoothnessFactors = (1.0, 1.0),
        strategy: TrainingStrategy = TrainingStrategy.GRADIENT_MATCHING,
    ) -> None:
        if not (task.field and strategy is TrainingStrategy.REGULARIZATION_PATH):
            config = NetworkConfig(spec, smoothness, (seed + 7919 * len(candidates)) % 2**32)
            candidates.append(Candidate(config, strategy))

    if inputs == 1:
        add_candidate(build_spec(8))
        add_candidate(build_spec(20))
    elif outputs > MAX_DIRECT_STATES:
        add_candidate(build_spec(3, AddSpec(width=MAX_DIRECT_STATES)))
    else:
        products = MultSpec(width=outputs + PRODUCT_NODE_COUNT, additive=outputs)
        additive, coarse, fine = build_spec(4), build_spec(3, products), build_spec(6, products)
        add_candidate(additive)
        if task.hidden_states:
            add_candidate(fine, WEAK_SMOOTHNESS, TrainingStrategy.REGULARIZATION_PATH)
            add_candidate(additive, QUADRATIC_SMOOTHNESS, TrainingStrategy.REGULARIZATION_PATH)
        add_candidate(coarse, QUADRATIC_SMOOTHNESS)
        add_candidate(coarse)
        if not task.hidden_states:
            add_candidate(coarse, QUADRATIC_SMOOTHNESS, TrainingStrategy.NOISE_FREE)
        add_candidate(coarse, strategy=TrainingStrategy.REGULARIZATION_PATH)
        add_candidate(build_spec(6, AddSpec(width=outputs + 2)))
        add_candidate(fine, (0.1, 1.0))
        for _ in range(RESTART_COUNT):
            add_candidate(fine, WEAK_SMOOTHNESS, TrainingStrategy.REGULARIZATION_PATH)
    return candidates
