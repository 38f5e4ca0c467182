"""Time of one optimizer step: Adam against other KAN libraries, and LM against its J'J product."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.timing import KANSMITH, TimedCall, compare_timings
from kan_engine import Network, NetworkSpec
from kan_engine.optim.adam import Adam
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.objective import PenalizedObjective
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError

LEARNING_RATE = 1e-4
SHAPES = (((8, 16, 1), 4096), ((64, 64, 64, 1), 1024), ((784, 64, 10), 256))


class Case(NamedTuple):
    widths: tuple[int, ...]
    row_count: int
    basis: str
    grid: int
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{list(self.widths)} x {self.row_count:,} rows, {self.basis} grid {self.grid}"

    def generate_rows(self, dtype: torch.dtype = torch.float32) -> Rows:
        samples = np.random.default_rng(0).uniform(-1, 1, (self.row_count, self.widths[0]))
        x = torch.from_numpy(samples).to(self.device, dtype)
        return Rows(x, (3 * x[:, : self.widths[-1]] * x[:, -1:]).sin())

    def build_objective(
        self, kind: str = "add", dtype: torch.dtype = torch.float32
    ) -> SquaredError:
        layers = [{"kind": kind, "width": width} for width in self.widths[1:]]
        spec = NetworkSpec.model_validate(
            {"basis": self.basis, "grid": self.grid, "layers": layers}
        )
        rows = self.generate_rows(dtype)
        return SquaredError(Network.build(spec, rows.x, self.widths[-1]), rows)


def prepare_kansmith_step(case: Case, kind: str = "add") -> TimedCall:
    objective, adam = case.build_objective(kind), Adam(LEARNING_RATE)
    weights = objective.function.weights.detach()
    adam.begin_stage(steps=1)
    return lambda: adam.update_weights(weights, objective.compute_gradient(weights)[1])


def prepare_matrix_products(case: Case) -> TimedCall:
    """The matrix products alone: a lower bound for layers that use a dense feature matrix."""
    edge_parameters = NetworkSpec.model_validate(
        {"basis": case.basis, "grid": case.grid}
    ).edge_parameters
    ones = partial(torch.ones, device=case.device)
    layers = [
        (
            ones(case.row_count, inputs * edge_parameters),
            ones(inputs * edge_parameters, width),
            ones(case.row_count, width),
        )
        for inputs, width in pairwise(case.widths)
    ]

    def step() -> None:
        for index, (features, weights, gradient) in enumerate(layers):
            features @ weights, features.T @ gradient, index and gradient @ weights.T

    return step


def _prepare_torch_step(case: Case, model: torch.nn.Module) -> TimedCall:
    x, y, _ = case.generate_rows()
    adam = torch.optim.Adam(model.to(case.device).parameters(), LEARNING_RATE, fused=True)

    def step() -> None:
        adam.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        adam.step()

    return step


def prepare_spline_library_step(case: Case, name: str) -> TimedCall:
    """inkan and flashkan have only B-splines, so against RBFs they get a basis of equal size."""
    torch.compiler.reset()
    grid = case.grid if case.basis == "bspline" else case.grid - 3
    return _prepare_torch_step(case, __import__(name).KANNetwork(list(case.widths), grid_size=grid))


def prepare_pykan_step(case: Case) -> TimedCall | None:
    from kan import KAN

    if case.basis != "bspline":
        return None
    model = KAN(list(case.widths), grid=case.grid, auto_save=False, device=case.device)
    return _prepare_torch_step(case, model.speed())


def prepare_jaxkan_step(case: Case) -> TimedCall:
    import jax
    import optax
    from flax import nnx
    from jaxkan.models.KAN import KAN

    rbf = ("rbf", {"D": case.grid, "grid_range": (-1.0, 1.0), "residual": nnx.silu})
    kind, options = rbf if case.basis == "rbf" else ("spline", {"k": 3, "G": case.grid})
    graph, weights, other_state = nnx.split(KAN(list(case.widths), kind, options), nnx.Param, ...)
    x, y = (jax.numpy.asarray(tensor.numpy(force=True)) for tensor in case.generate_rows()[:2])
    adam = optax.adam(LEARNING_RATE)
    state = [weights, adam.init(weights)]

    @jax.jit
    def update(weights: Any, optimizer_state: Any, x: Any, y: Any) -> Any:
        gradient = jax.grad(lambda w: ((nnx.merge(graph, w, other_state)(x) - y) ** 2).mean())(
            weights
        )
        updates, optimizer_state = adam.update(gradient, optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state

    def step() -> Any:
        """On a GPU the caller waits for the array that is returned."""
        state[:] = update(*state, x, y)
        return jax.block_until_ready(state) if case.device == "cpu" else state[1][0].count

    return step


ADAM_IMPLEMENTATIONS = {
    KANSMITH: prepare_kansmith_step,
    "kansmith LeanKAN": partial(prepare_kansmith_step, kind="lean"),
    "bare matrix products": prepare_matrix_products,
    "inkan": partial(prepare_spline_library_step, name="inkan"),
    "flashkan": partial(prepare_spline_library_step, name="flashkan"),
    "jaxkan": prepare_jaxkan_step,
    "pykan": prepare_pykan_step,
}


def list_adam_cases() -> list[Case]:
    bases = ("bspline", "rbf")
    return [Case(*shape, b, grid) for shape in SHAPES for grid in (5, 50) for b in bases]


def prepare_lm_step(case: Case) -> TimedCall:
    objective = case.build_objective(dtype=torch.float64)
    weights = objective.function.weights.detach()
    problem, loss = PenalizedObjective(objective, None), objective.compute_loss(weights)
    return lambda: LevenbergMarquardt().advance_weights(problem, weights, loss, 1)


def prepare_gram_product(case: Case) -> TimedCall:
    """J'J by BLAS's symmetric rank-k update, which does half the work of a general product."""
    jacobian = np.ones((len(case.build_objective().function.weights), case.row_count))
    return lambda: jacobian @ jacobian.T


def main() -> None:
    compare_timings("One Adam step, float32", list_adam_cases(), ADAM_IMPLEMENTATIONS)
    cases = [Case((6, 12, 1), 10_000, "rbf", 5), Case((6, 8, 1), 10_000, "bspline", 5)]
    compare_timings(
        "One LM step, 504 parameters, float64",
        cases,
        {KANSMITH: prepare_lm_step, "bare J'J": prepare_gram_product},
    )


if __name__ == "__main__":
    main()
