"""Random starting values for constants, from dimensional analysis of the rates.

The terms of a sum have similar magnitudes, a function's argument is of order one, and a rate is of
the order of its state over a time scale of the data. In logarithms these are linear equations in
the unknown magnitudes. Solving them with random right-hand sides gives starts that are plausible
in any units, which log-uniform sampling over many decades almost never does.
"""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.problem import EstimationProblem
from kan_engine.kernels.tape import compile_tape, run_tape
from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    collect_variables,
)

EXPONENTS = (0.5, 1.0, 1.0, 1.5, 2.0, 2.0, 3.0, 4.0)
"""Starting values of a constant in an exponent."""
ARGUMENT_RANGES = {"exp": (0.1, 50.0), "sin": (0.3, 100.0), "cos": (0.3, 100.0)}
DEFAULT_ARGUMENT_RANGE = (0.3, 3.0)
_GUESS_WEIGHT = 3.0
_RIDGE = 1e-6
_MAX_LOG = 300.0


class _Magnitude(NamedTuple):
    terms: Array
    """(draws, unknowns + 1): log |value| as an affine function of the unknown logarithms."""
    sign: float = 1.0
    """If all constants and variables are positive."""


def sample_magnitudes(
    problem: EstimationProblem,
    guesses: dict[str, float],
    count: int,
    spread: float,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return `count` draws of the constants, and of the magnitudes of the states.

    Args:
        guesses: Values near which half of the draws stay, by the name of a constant or state.
        spread: The standard deviation of the log ratio of two terms that balance.
    """
    system, balance = problem.system, _Balance(problem, count, spread, rng)
    for name, rate in zip(system.variables, system.rates, strict=False):
        balance.add_rate(name, rate)
    if problem.data.boluses is not None:
        for name, boluses in zip(system.variables, problem.data.boluses.T, strict=False):
            balance.add_bolus(name, system.bolus_factors.get(name), np.abs(boluses).max())
    values = balance.solve(guesses)
    constants = values[:, : len(system.constant_names)]
    lower, upper = system.lower_bounds, system.upper_bounds
    constants = np.where((upper <= 0) & (constants > 0), -constants, constants)
    is_outside = ((constants < lower) | (constants > upper)) & np.isfinite(upper - lower)
    uniform = lower + rng.random(constants.shape) * (upper - lower)
    constants = system.clip_constants(np.where(is_outside, uniform, constants))
    return constants, values[:, len(system.constant_names) :]


class _Balance:
    """The linear equations for a batch of draws, accumulated as normal equations."""

    def __init__(
        self, problem: EstimationProblem, count: int, spread: float, rng: np.random.Generator
    ) -> None:
        system, data = problem.system, problem.data
        self._count, self._spread, self._rng = count, spread, rng
        self._states = system.variables[: len(system.rates)]
        self._names = (*system.constant_names, *self._states)
        self._gram = np.zeros((count, len(self._names) + 1, len(self._names) + 1))
        self._exponents: dict[str, Array] = {}
        self._logs: dict[str, Array] = {}
        known = data.get_known_states(slice(None))
        known = known if data.resets is None else np.fmax(known, data.resets)
        columns = np.hstack([np.where(np.isnan(known), data.values, known), data.exogenous_inputs])
        for name, column in zip(system.variables, np.abs(columns).T, strict=True):
            if len(positive := column[column > 0]):
                # Half of the draws take the peak, where saturating terms act.
                draws = np.where(
                    rng.random(count) < 0.5, positive.max(), rng.choice(positive, count)
                )
                self._logs[name] = np.log(draws)
        spans = data.times[data.offsets[1:] - 1] - data.times[data.offsets[:-1]]
        self._time_range = float(np.quantile(data.durations, 0.1)), float(spans.max())

    def add_rate(self, state: str, rate: Expression) -> None:
        if collect_constants([rate]) or collect_variables([rate]):
            expected = self._measure(Variable(state)).terms
            expected[:, -1] -= self._draw_log_uniform(*self._time_range)
            self._add_equation(self._measure(rate).terms - expected)

    def add_bolus(self, state: str, factor: Expression | None, amount: float) -> None:
        """Require that a bolus is of the order of its state."""
        if amount:
            change = self._measure((factor or Number(1.0)) * float(amount)).terms
            self._add_equation(_GUESS_WEIGHT * (change - self._measure(Variable(state)).terms))

    def solve(self, guesses: dict[str, float]) -> Array:
        """Return the values (draws, constants + states)."""
        is_guided, signs = np.arange(self._count) % 2 == 0, np.ones(len(self._names))
        for name, guess in guesses.items():
            if guess and name in self._names:
                equation = self._make_unknown(name)
                equation[:, -1] = self._rng.normal(-np.log(abs(guess)), 1.0, self._count)
                self._add_equation(_GUESS_WEIGHT * is_guided[:, None] * equation)
                signs[self._names.index(name)] = np.sign(guess)
        matrices = self._gram[:, :-1, :-1] + _RIDGE * np.eye(len(self._names))
        logs = -np.linalg.solve(matrices, self._gram[:, :-1, -1:])[..., 0]
        values = signs * np.exp(logs.clip(-_MAX_LOG, _MAX_LOG))
        for index, name in enumerate(self._names):
            if name in self._exponents:
                values[:, index] = self._exponents[name]
            elif name in self._logs:
                values[:, index] = np.exp(self._logs[name])
        return values

    def _measure(self, node: Expression) -> _Magnitude:
        match node:
            case Variable(name) if name in self._logs:
                return _Magnitude(self._make_known(self._logs[name]))
            case Constant(name, _) if name in self._exponents:
                return _Magnitude(self._make_known(np.log(self._exponents[name])))
            case Variable(name) | Constant(name, _) if name in self._names:
                return _Magnitude(self._make_unknown(name))
            case Number(value) if value:
                return _Magnitude(self._make_known(np.log(abs(value))), np.sign(value))
            case Negation(argument):
                terms, sign = self._measure(argument)
                return _Magnitude(terms, -sign)
            case Operation("*" | "/" as operator, left, right):
                first, second = self._measure(left), self._measure(right)
                power = 1 if operator == "*" else -1
                return _Magnitude(first.terms + power * second.terms, first.sign * second.sign)
            case Operation("+" | "-", left, right):
                return self._measure_sum(self._measure(left), self._measure(right))
            case Operation("**", base, exponent) if not collect_variables([exponent]):
                return _Magnitude(
                    self._measure(base).terms * self._draw_exponent(exponent)[:, None]
                )
            case Operation("**", base, exponent):
                self._measure(base)
                return self._measure_call("", self._measure(exponent))
            case Call(function, argument):
                return self._measure_call(function, self._measure(argument))
        return _Magnitude(self._make_known(0.0))

    def _measure_sum(self, first: _Magnitude, second: _Magnitude) -> _Magnitude:
        difference = first.terms - second.terms
        if not difference[:, :-1].any():
            return _Magnitude(np.where(difference[:, -1:] > 0, first.terms, second.terms))
        log_ratios = self._rng.normal(0, self._spread, self._count)
        self._add_equation(difference - self._make_known(log_ratios))
        return _Magnitude(np.where(log_ratios[:, None] > 0, first.terms, second.terms))

    def _measure_call(self, function: str, argument: _Magnitude) -> _Magnitude:
        if function in ("sqrt", "abs"):
            return _Magnitude(argument.terms * (0.5 if function == "sqrt" else 1.0))
        logs = argument.terms[:, -1]
        if argument.terms[:, :-1].any() and function != "sign":
            logs = self._draw_log_uniform(*ARGUMENT_RANGES.get(function, DEFAULT_ARGUMENT_RANGE))
            self._add_equation(_GUESS_WEIGHT * (argument.terms - self._make_known(logs)))
        exponents = argument.sign * np.exp(logs.clip(max=np.log(_MAX_LOG)))
        return _Magnitude(self._make_known(exponents if function == "exp" else 0.0))

    def _draw_exponent(self, exponent: Expression) -> Array:
        for name in collect_constants([exponent]):
            self._exponents.setdefault(name, self._rng.choice(EXPONENTS, self._count))
        program = compile_tape([exponent], [])
        draws = np.array([self._exponents[name] for name in collect_constants([exponent])])
        rows = draws.reshape(-1, self._count).T
        unique, inverse = np.unique(rows, axis=0, return_inverse=True)
        values = np.array([run_tape(program, row, np.zeros((0, 1)))[0, 0] for row in unique])
        return np.nan_to_num(values[inverse], nan=1.0, posinf=1.0, neginf=1.0)

    def _draw_log_uniform(self, low: float, high: float) -> Array:
        return self._rng.uniform(np.log(low), np.log(max(low, high)), self._count)

    def _make_known(self, logs: Array | float) -> Array:
        terms = np.zeros(self._gram.shape[:2])
        terms[:, -1] = logs
        return terms

    def _make_unknown(self, name: str) -> Array:
        terms = self._make_known(0.0)
        terms[:, self._names.index(name)] = 1.0
        return terms

    def _add_equation(self, terms: Array) -> None:
        """Require that `terms` is zero, in the least-squares sense."""
        self._gram += terms[:, :, None] * terms[:, None, :]
