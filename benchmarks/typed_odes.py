"""Typed ODEs without guesses, against SciPy's least squares started at the true constants.

Each problem is one of `FAMILIES` with random constants, in random units of time and amount, so that
the constants span 1e-9 to 1e9. The noise is constant or relative, at 1% to 5%. Both fits are
given its standard deviations, unless --estimate-noise withholds them from Kansmith. A fit reaches
SciPy's optimum if its chi-square, with the initial states refitted, is less than 1 above SciPy's,
or with --estimate-noise, if it lies within SciPy's 95% confidence region.
"""

import argparse
import time
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import sympy
from scipy.integrate import odeint
from scipy.optimize import least_squares
from scipy.stats import chi2

import kan_engine

MAX_LOG10_CONSTANT = 9
TIME_UNIT_DECADES, AMOUNT_UNIT_DECADES = 6, 8


@dataclass(frozen=True)
class Family:
    """A system in units where time and amount are about 1."""

    rates: dict[str, str]
    constants: dict[str, tuple[float, int, int]]
    """By name: a typical value, and its powers of time and of amount."""
    initial_states: list[list[float]]
    """One for each trajectory. Those of hidden states are given as `initial`."""
    duration: float
    sample_count: int = 30
    first_log_time: float | None = None
    """If set, the samples are spaced logarithmically from this time."""
    conditions: dict[str, list[float]] = field(default_factory=dict)
    """Columns with one value for each trajectory."""


FAMILIES = {
    "logistic": Family({"x": "r*x*(1 - x/K)"}, {"r": (1, -1, 0), "K": (1, 0, 1)}, [[1e-4]], 25),
    "gompertz": Family({"x": "r*x*log(K/x)"}, {"r": (1, -1, 0), "K": (1, 0, 1)}, [[1e-3]], 7, 15),
    "michaelis_menten": Family(
        {"s": "-Vmax*s/(Km + s)"}, {"Vmax": (1, -1, 1), "Km": (1, 0, 1)}, [[4], [1]], 9, 15
    ),
    "reaction_order": Family(
        {"c": "-k*c*(c/c0)**n"},
        {"k": (1, -1, 0), "n": (0.8, 0, 0)},
        [[3], [1]],
        6,
        conditions={"c0": [1, 1]},
    ),
    "arrhenius": Family(
        {"c": "-A*exp(-E/(8.314*T))*c"},
        {"A": (1e6, -1, 0), "E": (36_000, 0, 0)},
        [[1], [1], [1]],
        3,
        12,
        conditions={"T": [295, 315, 335]},
    ),
    "cooling": Family(
        {"u": "-h*(u - ambient)"}, {"h": (1, -1, 0), "ambient": (-1, 0, 1)}, [[3]], 5, 10
    ),
    "chain": Family(
        {"a": "-k1*a", "b": "k1*a - k2*b", "c": "k2*b"},
        {"k1": (300, -1, 0), "k2": (0.1, -1, 0)},
        [[1, 0, 0]],
        40,
        first_log_time=1e-4,
    ),
    "sir": Family(
        {"s": "-b*s*i", "i": "b*s*i - g*i"}, {"b": (4, -1, -1), "g": (0.7, -1, 0)}, [[1, 1e-4]], 12
    ),
    "lotka_volterra": Family(
        {"x": "a*x - b*x*y", "y": "c*x*y - d*y"},
        {"a": (1.5, -1, 0), "b": (1, -1, -1), "c": (1, -1, -1), "d": (3, -1, 0)},
        [[1.5, 1]],
        10,
        50,
    ),
    "robertson": Family(
        {"a": "-k1*a + k3*b*c", "b": "k1*a - k3*b*c - k2*b**2", "c": "k2*b**2"},
        {"k1": (0.04, -1, 0), "k2": (3e7, -1, -1), "k3": (1e4, -1, -1)},
        [[1, 0, 0]],
        1e4,
        40,
        first_log_time=1e-4,
    ),
    "hill": Family(
        {"u": "-d1*u", "m": "v*u**n/(K**n + u**n) - d2*m"},
        {"d1": (0.5, -1, 0), "v": (2, -1, 1), "K": (1, 0, 1), "n": (2.5, 0, 0), "d2": (1, -1, 0)},
        [[6, 0], [1.5, 1]],
        10,
    ),
    "monod": Family(
        {"x": "mu*x*s/(Ks + s)", "s": "-mu*x*s/(Ks + s)/Y"},
        {"mu": (1, -1, 0), "Ks": (1, 0, 1), "Y": (0.5, 0, 0)},
        [[0.05, 4], [0.2, 1.5]],
        9,
        20,
    ),
    "van_der_pol": Family(
        {"x": "w*y", "y": "m*(1 - (x/L)**2)*y - w*x"},
        {"w": (1, -1, 0), "m": (1, -1, 0), "L": (1, 0, 1)},
        [[0.5, 0]],
        25,
        80,
    ),
    "hidden_velocity": Family(
        {"x": "hidden_1", "hidden_1": "-k*(x - rest) - c*hidden_1"},
        {"k": (4, -2, 0), "c": (0.2, -1, 0), "rest": (0.3, 0, 1)},
        [[1.5, 0]],
        20,
        80,
    ),
    "oral_dose": Family(
        {"c": "ka*hidden_1/V - ke*c", "hidden_1": "-ka*hidden_1"},
        {"ka": (3, -1, 0), "V": (30, 0, 0), "ke": (0.3, -1, 0)},
        [[0, 30]],
        10,
        14,
        first_log_time=0.08,
    ),
    "two_compartments": Family(
        {"c": "-(k10 + k12)*c + k21*hidden_1", "hidden_1": "k12*c - k21*hidden_1"},
        {"k10": (1, -1, 0), "k12": (3, -1, 0), "k21": (0.7, -1, 0)},
        [[1, 0]],
        20,
        20,
        first_log_time=0.03,
    ),
}


class Problem:
    """One random instance of a family."""

    def __init__(self, family, rng):
        self.family, self.states = family, list(family.rates)
        self.measured = [name for name in self.states if not name.startswith("hidden")]
        typical, time_powers, amount_powers = np.array(list(family.constants.values())).T
        while True:
            time_unit = 10 ** rng.uniform(-TIME_UNIT_DECADES, TIME_UNIT_DECADES)
            self.amount_unit = 10 ** rng.uniform(-AMOUNT_UNIT_DECADES, AMOUNT_UNIT_DECADES)
            # An activation energy varies little, since the rate is exponential in it.
            spreads = np.where([name == "E" for name in family.constants], 0.03, 0.4)
            self.constants = typical * np.exp(spreads * rng.uniform(-1, 1, len(typical)))
            self.constants *= time_unit**time_powers * self.amount_unit**amount_powers
            if np.abs(np.log10(np.abs(self.constants))).max() <= MAX_LOG10_CONSTANT:
                break
        times = np.linspace(0, family.duration, family.sample_count)
        if family.first_log_time:
            times[1:] = np.geomspace(family.first_log_time, family.duration, len(times) - 1)
        self.times = times * time_unit
        self.initial_states = np.array(family.initial_states, float) * self.amount_unit
        self.conditions = {
            name: np.array(values, float) * (self.amount_unit if name == "c0" else 1)
            for name, values in family.conditions.items()
        }
        names = [*self.states, *family.constants, *self.conditions]
        symbols = {name: sympy.Symbol(name) for name in names}
        rates = [sympy.parse_expr(text, symbols) for text in family.rates.values()]
        self.compute_rates = sympy.lambdify([list(symbols.values())], rates, "math")
        exact = self.simulate(self.constants, self.initial_states)
        level, peaks = rng.uniform(0.01, 0.05), np.abs(exact).max(axis=(0, 1))
        self.stds = level * (np.abs(exact) + 1e-4 * peaks if rng.random() < 0.5 else 0.4 * peaks)
        self.observed = exact + self.stds * rng.standard_normal(exact.shape)

    def simulate(self, constants, initial_states):
        """Return the measured states, (trajectories, times, states), by LSODA."""
        paths = []
        for index, state in enumerate(initial_states):
            fixed = [*constants, *(values[index] for values in self.conditions.values())]
            paths.append(
                odeint(
                    lambda u, _, fixed=fixed: self.compute_rates([*u.tolist(), *fixed]),
                    state,
                    self.times,
                    rtol=1e-9,
                    atol=1e-15 * self.amount_unit,
                    mxstep=5000,
                )
            )
        return np.array(paths)[..., : len(self.measured)]

    def compute_min_chi_square(self, constants, *, fit_constants):
        """Minimize over the measured states' initial values, and perhaps over the constants."""
        count, size = len(constants) * fit_constants, len(self.measured)
        units = np.broadcast_to(self.stds, self.observed.shape)[:, 0]

        def compute_residuals(unknowns):
            values, states = constants.copy(), self.initial_states.copy()
            values[:count] *= np.exp(unknowns[:count] - 1)
            states[:, :size] += units * (unknowns[count:].reshape(-1, size) - 1)
            try:
                residuals = (self.simulate(values, states) - self.observed) / self.stds
            except (ArithmeticError, TypeError, ValueError):  # The rates left their domain.
                return np.full(self.observed.size, 1e6)
            return np.nan_to_num(residuals.ravel(), nan=1e6)

        start = np.ones(count + units.size)
        result = least_squares(compute_residuals, start, diff_step=1e-4, ftol=1e-4, max_nfev=20)
        return 2 * result.cost

    def build_request(self, estimate_noise):
        """Return the table and the task."""
        frame = pd.concat(
            pd.DataFrame(values, columns=self.measured).assign(
                t=self.times, run=index, **{name: v[index] for name, v in self.conditions.items()}
            )
            for index, values in enumerate(self.observed)
        )
        sigma = {} if estimate_noise else {name: f"{name}_sd" for name in self.measured}
        stds = np.broadcast_to(self.stds, self.observed.shape).reshape(len(frame), -1)
        frame = frame.assign(**dict(zip(sigma.values(), stds.T, strict=False)))
        hidden = slice(len(self.measured), None)
        task = {
            "kind": "ode",
            "time": "t",
            "series": "run",
            "states": self.measured,
            "constants": list(self.conditions),
            "hidden_states": len(self.states[hidden]),
            "initial": dict(zip(self.states[hidden], self.initial_states[0, hidden], strict=True)),
            "known": self.family.rates,
            "learned": [],
            "sigma": sigma,
        }
        return frame, task

    def fit_card(self, estimate_noise):
        frame, task = self.build_request(estimate_noise)
        return kan_engine.fit(frame, {"task": task}).model.card


def run_problem(name, seed, estimate_noise):
    """Return the outcome, whether there was a notice, and the CPU seconds of the fit."""
    problem, start_time = Problem(FAMILIES[name], np.random.default_rng(seed)), time.process_time()
    try:
        card = problem.fit_card(estimate_noise)
    except kan_engine.InputError as error:
        print(f"{name} {seed}: {error}")
        return "reported", True, time.process_time() - start_time
    seconds = time.process_time() - start_time
    constants = np.array([card.dynamics.constants[key].value for key in problem.family.constants])
    excess = problem.compute_min_chi_square(constants, fit_constants=False)
    excess -= problem.compute_min_chi_square(problem.constants, fit_constants=True)
    limit = chi2.ppf(0.95, len(constants)) if estimate_noise else 1.0
    outcome = "reached" if excess < limit else "reported" if card.notices else "silent"
    if outcome != "reached" or card.notices:
        ratios = np.round(constants / problem.constants, 3)
        print(f"{name} {seed}: {outcome}, chi-square {excess:+.3g}, ratios {ratios}", *card.notices)
    return outcome, bool(card.notices), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first problem")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--estimate-noise", action="store_true")
    arguments = parser.parse_args()
    names = list(FAMILIES)
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    problems = [(names[seed % len(names)], seed) for seed in seeds]
    results = [
        run_problem(name, seed, arguments.estimate_noise)
        for name, seed in problems
        if name in arguments.only
    ]
    outcomes, has_notice, seconds = map(np.array, zip(*results, strict=True))
    print(
        f"Of {len(outcomes)} fits, {(outcomes == 'reached').sum()} reached SciPy's optimum "
        f"({(has_notice & (outcomes == 'reached')).sum()} with a notice), "
        f"{(outcomes == 'reported').sum()} missed it with a notice or an error, and "
        f"{(outcomes == 'silent').sum()} missed it silently. CPU seconds: median "
        f"{np.median(seconds):.2f}, 90th percentile {np.quantile(seconds, 0.9):.2f}."
    )


if __name__ == "__main__":
    main()
