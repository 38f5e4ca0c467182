"""Time to a target accuracy in the engine, against diffrax, torchdiffeq and pykan."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import kan_engine
from benchmarks.dynamics import (
    SCHROEDINGER_NETWORK,
    SCHROEDINGER_SNAPSHOTS,
    build_frame_and_task,
    fit_ode,
    simulate_model,
    solve_schroedinger,
)
from benchmarks.problems import LOTKA_VOLTERRA_NETWORK, compute_rmse
from benchmarks.scoring.peers import train_pykan
from benchmarks.timing import KANSMITH, Timing, get_peak_rss_mb, print_timing, run_isolated
from examples.make_data import generate_lotka_volterra

LAWS: dict[str, Callable[..., np.ndarray]] = {
    "exp(sin(pi a) + b^2)": lambda a, b, c: np.exp(np.sin(np.pi * a) + b**2),
    "a b / sqrt(2 + c)": lambda a, b, c: a * b / np.sqrt(2 + c),
    "tanh(a + b c) + a^2": lambda a, b, c: np.tanh(a + b * c) + a**2,
}

type FitCall = Callable[[int, float], float]
"""Takes a seed and a timeout in seconds, trains, and returns the MSE."""


class FitResult(NamedTuple):
    timing: Timing
    errors: list[float]


class Case(NamedTuple):
    """A KAN-ODE to train to `target_mse` on one trajectory."""

    title: str
    times: np.ndarray
    trajectory: np.ndarray
    network: dict[str, Any]
    target_mse: float
    split: dict[str, float]
    device: str = "cpu"


def build_lotka_volterra_case() -> Case:
    frame = generate_lotka_volterra()
    trajectory = frame[["prey", "predator"]].to_numpy()
    return Case("Lotka-Volterra", frame.t.to_numpy(), trajectory, LOTKA_VOLTERRA_NETWORK, 1e-6, {})


def build_schroedinger_case(device: str = "cpu") -> Case:
    times, trajectory = (part[SCHROEDINGER_SNAPSHOTS] for part in solve_schroedinger())
    return Case(
        "Schrödinger", times, trajectory, SCHROEDINGER_NETWORK, 2e-5, {"validation": 0}, device
    )


def prepare_kansmith_fit(case: Case) -> FitCall:
    frame, task = build_frame_and_task(case.times, case.trajectory)
    spec = {"network": case.network, "split": case.split, "device": case.device}

    def run_fit(seed: int, seconds: float) -> float:
        model, _ = fit_ode(frame, task, seed=seed, **spec)
        simulated = simulate_model(model, case.trajectory[0], case.times)
        return compute_rmse(simulated, case.trajectory) ** 2

    return run_fit


def _initialize_network(case: Case, seed: int) -> kan_engine.Network:
    """Kansmith's architecture for a peer, with small initial weights as in the LeanKAN paper."""
    spec, x = kan_engine.NetworkSpec.model_validate(case.network), torch.tensor(case.trajectory)
    network = kan_engine.Network.build(spec, x.to(case.device), x.shape[1], seed)
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(len(network.weights), generator=generator, dtype=torch.float64)
    return network.with_weights(0.1 * (2 / x.shape[1]) ** 0.5 * weights.to(case.device))


def _train_to_target(step: Callable[[], float], target_mse: float, seconds: float) -> float:
    best, deadline = math.inf, time.perf_counter() + seconds
    while best > target_mse and time.perf_counter() < deadline:
        best = min(best, step())
    return best


def prepare_torchdiffeq_adam(case: Case) -> FitCall:
    from torchdiffeq import odeint

    times, trajectory = (
        torch.tensor(part, device=case.device) for part in (case.times, case.trajectory)
    )

    def run_fit(seed: int, seconds: float) -> float:
        network = _initialize_network(case, seed)
        adam = torch.optim.Adam(network.parameters(), 5e-3)

        def step() -> float:
            adam.zero_grad()
            solution = odeint(lambda _, u: network(u), trajectory[:1], times, method="rk4")[:, 0]
            (loss := (solution - trajectory).square().mean()).backward()
            adam.step()
            return loss.item()

        return _train_to_target(step, case.target_mse, seconds)

    return run_fit


def _build_diffrax_residuals(case: Case) -> Callable[..., Any]:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    times, trajectory = jnp.asarray(case.times), jnp.asarray(case.trajectory)
    states, width = trajectory.shape[1], case.network["layers"][0]["width"]
    multiplied_count, first_layer_size = (width + 1) // 2, 6 * states * width

    def evaluate_edges(x: Any, coefficients: Any) -> Any:
        basis_values = jnp.exp(-2 * (jnp.tanh(x)[:, None] - jnp.linspace(-1, 1, 5)) ** 2)
        return jnp.einsum(
            "if,ifs->is", jnp.column_stack([basis_values, jax.nn.silu(x)]), coefficients
        )

    def compute_rates(_: Any, state: Any, weights: Any) -> Any:
        hidden = evaluate_edges(state, weights[:first_layer_size].reshape(states, 6, width)).sum(0)
        last = evaluate_edges(hidden, weights[first_layer_size:].reshape(width, 6, states))
        return last[:multiplied_count].prod(0) + last[multiplied_count:].sum(0)

    def compute_residuals(weights: Any, adjoint: Any) -> Any:
        options = {"saveat": diffrax.SaveAt(ts=times), "max_steps": 40, "adjoint": adjoint}
        term, solver = diffrax.ODETerm(compute_rates), diffrax.Tsit5()
        solution = diffrax.diffeqsolve(
            term, solver, 0, times[-1], 0.1, trajectory[0], weights, **options
        )
        return solution.ys - trajectory

    return compute_residuals


def prepare_diffrax_lm(case: Case) -> FitCall:
    import diffrax
    import equinox
    import optimistix

    class Solver(optimistix.LevenbergMarquardt):
        """Terminates at `target_mse`."""

        def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            done, result = super().terminate(fn, y, args, options, state, tags)
            reached = ~state.first_step & ((state.f_info.residual**2).mean() <= case.target_mse)
            return done | reached, result

    compute_residuals, solver = _build_diffrax_residuals(case), Solver(1e-12, 1e-12)

    @equinox.filter_jit
    def solve(weights: Any) -> Any:
        mode = diffrax.ForwardMode()
        solution = optimistix.least_squares(
            compute_residuals, solver, weights, mode, max_steps=400, throw=False
        )
        return (compute_residuals(solution.value, mode) ** 2).mean()

    return lambda seed, _: float(solve(_initialize_network(case, seed).weights.numpy(force=True)))


def prepare_diffrax_adam(case: Case) -> FitCall:
    import diffrax
    import jax
    import optax

    compute_residuals, adam = _build_diffrax_residuals(case), optax.adam(5e-3)
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=40)

    @jax.jit
    def update(weights: Any, optimizer_state: Any) -> Any:
        compute_loss_and_gradient = jax.value_and_grad(
            lambda w: (compute_residuals(w, adjoint) ** 2).mean()
        )
        loss, gradient = compute_loss_and_gradient(weights)
        updates, optimizer_state = adam.update(gradient, optimizer_state)
        return weights + updates, optimizer_state, loss

    def run_fit(seed: int, seconds: float) -> float:
        weights = jax.numpy.asarray(_initialize_network(case, seed).weights.numpy(force=True))
        state = [weights, adam.init(weights), math.inf]

        def step() -> float:
            state[:] = update(*state[:2])
            return float(state[2])

        return _train_to_target(step, case.target_mse, seconds)

    return run_fit


def _time_fits(
    prepare_fit: Callable[[Case], FitCall], case: Case, seed_count: int, seconds: float
) -> FitResult:
    run_fit, times, errors = prepare_fit(case), [], []
    for seed, timeout in [(0, 0.01), *((seed, seconds) for seed in range(seed_count))]:
        start_time = time.perf_counter()
        errors.append(run_fit(seed, timeout))
        times.append(time.perf_counter() - start_time)
    return FitResult(Timing(times[0], times[1:], get_peak_rss_mb()), errors[1:])


def compare_ode_fits(case: Case, seed_count: int, seconds: float, include_lm: bool) -> None:
    """`include_lm` adds optimistix, whose dense Jacobian suits only a small network."""
    print(f"\n{case.title} to a train MSE of {case.target_mse:g}. Peers that miss it timed out.")
    implementations = {
        KANSMITH: (prepare_kansmith_fit, case, seed_count),
        "diffrax, Adam": (prepare_diffrax_adam, case, 2),
        "torchdiffeq, Adam": (prepare_torchdiffeq_adam, case, 2),
    }
    if include_lm:
        implementations["diffrax, optimistix LM"] = (prepare_diffrax_lm, case, seed_count)
    results = {
        name: run_isolated(_time_fits, *entry, seconds) for name, entry in implementations.items()
    }
    for name, result in results.items():
        if result:
            reached = sum(error <= case.target_mse for error in result.errors)
            median = statistics.median(result.errors)
            note = f"{reached} of {len(result.errors)} reach it, median MSE {median:.0e}"
            print_timing(name, result.timing, results[KANSMITH].timing, note)


def _sample_law(law: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    x = np.random.default_rng(0).uniform(-1, 1, (3, 2000))
    frame = pd.DataFrame(dict(zip("abc", x, strict=True)) | {"y": LAWS[law](*x)})
    frame["y"] = (frame.y - frame.y.mean()) / frame.y.std()
    return frame[:1000], frame[1000:]


def _time_pykan_fit(law: str) -> FitResult:
    import_module("kan")  # Not part of the timing.
    (x, y), (test, expected) = (
        torch.tensor(part.values).split(3, dim=1) for part in _sample_law(law)
    )
    start_time = time.perf_counter()
    model = train_pykan(x, y)
    seconds = time.perf_counter() - start_time
    error = (model(test) - expected).square().mean().sqrt().item()
    return FitResult(Timing(seconds, [seconds], get_peak_rss_mb()), [error])


def _time_kansmith_fit(law: str, target_rmse: float) -> FitResult:
    """Use default settings and the smallest `max_steps`, in increments of 50%, that suffices."""
    train, test = _sample_law(law)

    def run_fit(steps: int) -> tuple[float, float]:
        start_time = time.perf_counter()
        spec = {"task": {"kind": "regression", "targets": ["y"]}, "training": {"max_steps": steps}}
        model = kan_engine.fit(train, spec).model
        seconds = time.perf_counter() - start_time
        return seconds, compute_rmse(model.predict(test).columns["y"], test.y)

    cold_seconds, _ = run_fit(steps := 20)
    while (error := run_fit(steps)[1]) > target_rmse and steps < 10_000:
        steps += steps // 2
    return FitResult(
        Timing(cold_seconds, [run_fit(steps)[0] for _ in range(3)], get_peak_rss_mb()), [error]
    )


def compare_law_fits() -> None:
    print("\nA smooth law on 1,000 rows, to pykan's final test error")
    for law in LAWS:
        if pykan_result := run_isolated(_time_pykan_fit, law):
            print(f"  {law}")
            our_result = run_isolated(_time_kansmith_fit, law, pykan_result.errors[0])
            for name, result in ((KANSMITH, our_result), ("pykan", pykan_result)):
                note = f"relative RMSE {result.errors[0]:.1e}"
                print_timing(name, result.timing, our_result.timing, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=10, help="timeout of each Adam run")
    arguments = parser.parse_args()
    compare_ode_fits(
        build_lotka_volterra_case(), arguments.seeds, arguments.seconds, include_lm=True
    )
    compare_ode_fits(build_schroedinger_case(), 2, 3 * arguments.seconds, include_lm=False)
    compare_law_fits()


if __name__ == "__main__":
    main()
