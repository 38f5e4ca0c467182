"""Check the tuned CUDA path against the PyTorch definition, on the device that will run it."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from kan_engine.backends import BACKENDS
from kan_engine.backends.pytorch import TorchBackend
from kan_engine.networks.network import Network
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt, StepRequest, prefetch_steps
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.loop import train
from kan_engine.optim.objective import PenalizedObjective
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.network import AddSpec, DenseSpec, LeanSpec, MultSpec, NetworkSpec

log = logging.getLogger(__name__)

TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3}
"""Relative to the largest entry of the expected result."""
LAYER_SPECS = (DenseSpec(width=3), MultSpec(width=3), LeanSpec(width=2, multiplied=2), AddSpec())
BATCH_MEMBER_COUNTS = {"cuda": 9, "cpu": 2}
"""Above eight members PyTorch calls other CUDA routines. A CPU interprets the kernels slowly."""


@cache
def verify_cuda_backend() -> tuple[str, ...]:
    """Return how the tuned path differs from the definition, and disable it if it does.

    The first call on a machine compiles the kernels.
    """
    return apply_cuda_check(partial(find_differences, torch.device("cuda")))


def apply_cuda_check(check: Callable[[], Iterable[str]]) -> tuple[str, ...]:
    """Return the differences that `check` yields. Any of them selects the definition for CUDA."""
    try:
        differences = tuple(check())
    except Exception as error:  # Triton or its C compiler is missing, or the GPU is too old.
        differences = (f"The tuned path raised {error!r:.500}.",)
    if differences:
        BACKENDS["cuda"] = TorchBackend
        log.warning("CUDA runs use the slower PyTorch definition. %s", " ".join(differences))
    return differences


def find_differences(device: torch.device) -> Iterator[str]:
    """Compare the device's backend with the definition, for both bases and every layer kind."""
    generator = torch.Generator().manual_seed(0)
    for basis, (dtype, tolerance) in itertools.product(("rbf", "bspline"), TOLERANCES.items()):
        x = torch.randn(48, 2, generator=generator, dtype=dtype).to(device)
        network = Network.build(NetworkSpec(basis=basis, grid=3, layers=LAYER_SPECS), x, outputs=2)
        actual = _compute_results(network, x)
        expected = _compute_results(_use_definition(network), x)
        if basis == "bspline" and dtype == torch.float64:
            actual["batch weights"], expected["batch weights"] = _train_batch(x)
        for name, reference in expected.items():
            error = float((actual[name] - reference).abs().max() / reference.abs().max())
            if not error <= tolerance:
                yield f"The {name} of a {basis} network in {dtype} differ by {error:.1e}."


def _use_definition(network: Network) -> Network:
    definition = network.with_weights(network.weights)
    definition.backend = TorchBackend(network.layers, network.weights)
    return definition


def _train_batch(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of seeds that trained as one batch, and alone on the definition."""

    def request_steps(network: Network) -> StepRequest:
        problem = PenalizedObjective(SquaredError(network, Rows(x, x.sin())), None)
        return StepRequest(BatchedLevenbergMarquardt(), problem, network.weights, 2)

    def train_members(networks: Iterable[Network]) -> Tensor:
        requests = list(map(request_steps, networks))
        prefetch_steps(requests)
        results = (train(r.problem.objective, r.weights, r.optimizer, steps=2) for r in requests)
        return torch.stack([result.weights for result in results])

    spec = NetworkSpec(basis="bspline", grid=2, layers=(AddSpec(width=2), AddSpec()))
    seeds = range(BATCH_MEMBER_COUNTS[x.device.type])
    networks = [Network.build(spec, x, outputs=2, seed=seed) for seed in seeds]
    return train_members(networks), train_members(map(_use_definition, networks))


def _compute_results(network: Network, x: Tensor) -> dict[str, Tensor]:
    x, weights = 1.5 * x, network.weights.detach()  # Partly beyond the grids.
    objective = SquaredError(network, Rows(x, x.sin()))
    values, weight_jacobian, input_jacobian = network.linearize(x, weights)
    results = {"values": values, "weight derivatives": weight_jacobian}
    results |= {
        "input derivatives": input_jacobian,
        "gradients": objective.compute_gradient(weights)[1],
    }
    for optimizer in (GraphedAdam(1e-3, batch_size=16), BatchedLevenbergMarquardt()):
        # Two steps, so that the second is a replay of the graph.
        trained = train(objective, weights, optimizer, steps=2).weights
        results[f"values after {optimizer.name}"] = network.evaluate(x, trained)
    return results
