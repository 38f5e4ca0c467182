"""The time of a typed ODE fit, beside SciPy's `least_squares` over `solve_ivp`.

The problems are those of `typed_odes`. Both fits get the noise's standard deviations, and the same
guesses, each within a factor of 2 of the truth. SciPy fits the logarithms of the constants and the
measured initial states, which it starts at the truth, with LSODA. Kansmith's time is all of `fit`,
from the table to the model with its report: profile intervals, statistics and the posterior.
"""

import argparse
import time
import warnings
from dataclasses import replace

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import kan_engine
from benchmarks.typed_odes import FAMILIES, Problem

MAX_GUESS_RATIO = 2.0
MAX_EVALUATIONS, MAX_RATE_CALLS = 50, 10_000
"""SciPy's limits, which keep a fit that is lost from inflating its time."""


def fit_with_scipy(problem, guesses, tolerance):
    """Return the constants."""
    count, size, span = len(guesses), len(problem.measured), problem.times[[0, -1]]
    units = np.broadcast_to(problem.stds, problem.observed.shape)[:, 0]

    def compute_residuals(unknowns):
        constants, states = guesses * np.exp(unknowns[:count] - 1), problem.initial_states.copy()
        states[:, :size] += units * (unknowns[count:].reshape(-1, size) - 1)
        paths = np.full(problem.observed.shape, np.nan)
        for index, state in enumerate(states):
            fixed = [*constants.tolist(), *(each[index] for each in problem.conditions.values())]
            calls = iter(range(MAX_RATE_CALLS))

            def compute_rates(_, u, fixed=fixed, calls=calls):
                next(calls)
                return problem.compute_rates([*u.tolist(), *fixed])

            try:
                path = solve_ivp(
                    compute_rates,
                    span,
                    state,
                    "LSODA",
                    problem.times,
                    rtol=tolerance,
                    atol=1e-4 * tolerance * problem.amount_unit,
                ).y
                paths[index, : path.shape[1]] = path[:size].T
            except (ArithmeticError, AttributeError, StopIteration, TypeError, ValueError):
                continue  # The rates left their domain, or the solution diverged.
        return np.nan_to_num((paths - problem.observed) / problem.stds, nan=1e6).ravel()

    start = np.ones(count + units.size)
    result = least_squares(
        compute_residuals, start, x_scale="jac", diff_step=tolerance**0.5, max_nfev=MAX_EVALUATIONS
    )
    return guesses * np.exp(result.x[:count] - 1)


def fit_with_kansmith(problem, frame, task):
    estimates = kan_engine.fit(frame, {"task": task}).model.card.dynamics.constants
    return np.array([estimates[name].value for name in problem.family.constants])


def repeat_trajectories(family, count, rng):
    """Return the family with `count` trajectories, whose measured states start up to 20% apart."""
    if not count:
        return family
    is_measured = [not name.startswith("hidden") for name in family.rates]
    states = np.resize(np.array(family.initial_states, float), (count, len(is_measured)))
    return replace(
        family,
        initial_states=states * (1 + is_measured * rng.uniform(-0.2, 0.2, states.shape)),
        conditions={name: np.resize(values, count) for name, values in family.conditions.items()},
    )


def run_problem(name, seed, tolerance, trajectory_count):
    """Return, for SciPy and for Kansmith with and without guesses, the seconds and the success."""
    rng = np.random.default_rng(seed)
    problem = Problem(repeat_trajectories(FAMILIES[name], trajectory_count, rng), rng)
    # An activation energy is in an exponent, where a factor of 2 would be no guess at all.
    powers = [rng.uniform(-1, 1) * (0.05 if key == "E" else 1) for key in problem.family.constants]
    guesses = problem.constants * MAX_GUESS_RATIO ** np.array(powers)
    frame, task = problem.build_request(estimate_noise=False)
    guessed_task = task | {"guesses": dict(zip(problem.family.constants, guesses, strict=True))}
    best = problem.compute_min_chi_square(problem.constants, fit_constants=True)
    results = []
    for run_fit in (
        lambda: fit_with_scipy(problem, guesses, tolerance),
        lambda: fit_with_kansmith(problem, frame, guessed_task),
        lambda: fit_with_kansmith(problem, frame, task),
    ):
        start_time = time.process_time()
        constants, seconds = run_fit(), time.process_time() - start_time
        excess = problem.compute_min_chi_square(constants, fit_constants=False) - best
        results.append((seconds, excess < 1))
    cells = (
        f"{1000 * seconds:8.0f}{' ' if is_optimal else '!'}" for seconds, is_optimal in results
    )
    print(f"{name:18}", *cells)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2 * len(FAMILIES))
    parser.add_argument("--rtol", type=float, default=1e-8, help="of solve_ivp")
    parser.add_argument("--trajectories", type=int, help="default: the family's own 1 to 3")
    arguments, names = parser.parse_args(), list(FAMILIES)
    warnings.simplefilter("ignore")
    Problem(FAMILIES[names[0]], np.random.default_rng(0)).fit_card(False)  # Loads the kernels.
    print("CPU milliseconds of SciPy, Kansmith, and Kansmith with no guesses; ! missed the optimum")
    seconds, is_optimal = np.transpose(
        [
            run_problem(names[k % len(names)], k, arguments.rtol, arguments.trajectories)
            for k in range(arguments.count)
        ]
    )
    for label, times, successes in zip(
        ("SciPy", "Kansmith", "Kansmith, no guesses"), seconds, is_optimal, strict=True
    ):
        ratios = seconds[0] / times
        print(
            f"{label}: {successes.sum():.0f} of {len(times)} at the optimum, median "
            f"{1000 * np.median(times):.0f} ms. Speedup: {np.exp(np.log(ratios).mean()):.1f}x "
            f"geometric mean ({ratios.min():.1f} to {ratios.max():.1f}), "
            f"{seconds[0].sum() / times.sum():.1f}x in total."
        )


if __name__ == "__main__":
    main()
