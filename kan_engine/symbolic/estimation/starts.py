"""Random starting values, from the structure of the expressions and the scales of the data.

Each start looks at a few random rows, its probes. The required magnitude of a node is passed down
the tree, so that at the probes the terms of a sum are comparable, a function's argument is of
order one, a shift lies near its variable's values, and the root has the magnitude of the target.
The starts are therefore equally plausible in any units.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.expression import (
    PRIMITIVES,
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
from kan_engine.symbolic.estimation.problem import ConstantProblem

PROBE_COUNT = 6
PERIODIC_FUNCTIONS = frozenset({"sin", "cos", "tan"})
EXPONENT_RANGE = (0.2, 5.0)
EXPONENTIAL_ARGUMENT_RANGE = (0.1, 100.0)
DEFAULT_ARGUMENT_RANGE = (0.1, 10.0)
LOG_RATIO_STDS = (0.3, 1.0, 1.0, 2.0, 2.0, 3.0, 6.0)
"""Each start takes one as the standard deviation of the log ratio of comparable terms."""
SHIFT_PROBABILITY = 0.75
"""That a subtracted constant is a position among the other terms' values, and not a scale."""

type _Operand = tuple[Expression, int]
"""A term with its sign, or a factor with its power."""


def sample_starts(
    problem: ConstantProblem, guesses: Mapping[str, float], count: int, rng: np.random.Generator
) -> Array:
    """Return (count, constants) values within the bounds, with the `guesses` held."""
    sampler = _Sampler(problem, guesses, count, rng)
    for expression, targets in zip(problem.expressions, problem.targets, strict=True):
        filled = np.where(np.isnan(targets), np.nanmedian(targets), targets)
        sampler.assign_node(expression, sampler.draw_magnitude(filled[sampler.probe_rows]))
    return np.hstack([sampler.values[name] for name in problem.names])


def flatten_operands(node: Expression, direct: str, inverse: str) -> Iterator[_Operand]:
    """Yield the operands of a chain of the operators `direct` and `inverse`."""
    stack = [(node, 1)]
    while stack:
        node, sign = stack.pop()
        if isinstance(node, Operation) and node.operator in (direct, inverse):
            stack += [(node.right, sign if node.operator == direct else -sign), (node.left, sign)]
        elif isinstance(node, Negation):
            stack += (
                [(node.argument, -sign)]
                if direct == "+"
                else [(node.argument, sign), (Number(-1.0), 1)]
            )
        else:
            yield node, sign


class _Sampler:
    """Node values have shape (starts, probes). Constants and magnitudes have shape (starts, 1)."""

    def __init__(
        self,
        problem: ConstantProblem,
        guesses: Mapping[str, float],
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._problem, self._rng, self._shape = problem, rng, (count, 1)
        self.values = {name: np.full(self._shape, value) for name, value in guesses.items()}
        self.probe_rows = _draw_probe_rows(problem.targets, count, rng)
        self._probes = dict(
            zip(problem.variables, problem.columns[:, self.probe_rows], strict=True)
        )
        self._log_ratio_std = rng.choice(LOG_RATIO_STDS, self._shape)
        # Most formulas are written so that their constants are positive.
        self._allows_negative = self._draw_mask(0.5)
        self._ones = np.ones(self._shape)

    def assign_node(self, node: Expression, magnitude: Array, level: Array | None = None) -> Array:
        """Draw the node's unassigned constants, and return its values.

        Args:
            magnitude: The size that the node should have, if a constant can scale it.
            level: The value that the node should have at one probe, if a constant can shift it.
        """
        match node:
            case Variable(name):
                return self._probes[name]
            case Number(value):
                return self._ones * value
            case Constant(name, _):
                return self._set_constant(name, magnitude * self._draw_sign())
            case Negation(argument):
                return -self.assign_node(argument, magnitude, None if level is None else -level)
            case Operation("+" | "-", _, _):
                return self._assign_sum(node, magnitude, level)
            case Operation("*" | "/", _, _):
                return self._assign_product(node, magnitude)
            case Operation(_, base, exponent):
                return self._assign_power(base, exponent, magnitude)
            case Call(function, argument):
                values = self._assign_argument(function, argument, magnitude)
                return getattr(np, PRIMITIVES[function].numpy)(values)
        raise TypeError(f"node must be an expression, got {node!r}.")

    def draw_magnitude(self, values: Array) -> Array:
        """Return the absolute value at a probe, or the probes' range, which has no offset."""
        spread = np.ptp(values, axis=1, keepdims=True)
        size = np.abs(self._draw_probe(values))
        magnitude = np.where((self._draw_mask(0.5) & (spread > 0)) | (size == 0), spread, size)
        return np.where((magnitude > 0) & np.isfinite(magnitude), magnitude, 1.0)

    def _assign_sum(self, node: Expression, magnitude: Array, level: Array | None) -> Array:
        (first, sign), *terms = self._sort_operands(flatten_operands(node, "+", "-"))
        total = sign * self.assign_node(first, magnitude)
        for term, term_sign in terms:
            size = self.draw_magnitude(total) * self._draw_ratio()
            if isinstance(term, Constant) and term.name not in self.values:
                is_likely_shift = term_sign != sign or level is not None
                probability = SHIFT_PROBABILITY if is_likely_shift else 1 - SHIFT_PROBABILITY
                # The offset reaches positions just outside the data, such as a critical point.
                offset = np.ptp(total, axis=1, keepdims=True) * self._rng.normal(size=self._shape)
                position = self._draw_probe(total) + offset * self._draw_mask(0.3)
                shift = term_sign * ((0.0 if level is None else level) - position)
                is_shift = self._draw_mask(probability) & (offset != 0)
                self._set_constant(term.name, np.where(is_shift, shift, size * self._draw_sign()))
            total = total + term_sign * self.assign_node(term, size)
        return total

    def _assign_product(self, node: Expression, magnitude: Array) -> Array:
        *factors, (last, last_power) = self._sort_operands(flatten_operands(node, "*", "/"))
        product = self._ones
        for factor, power in factors:
            product = product * self.assign_node(factor, self._draw_ratio()) ** power
        size = (magnitude / self.draw_magnitude(product)) ** last_power
        return product * self.assign_node(last, size) ** last_power

    def _assign_power(self, base: Expression, exponent: Expression, magnitude: Array) -> Array:
        if not collect_variables([exponent]):
            for name in collect_constants([exponent]):
                self._set_constant(
                    name, self._draw_log_uniform(*EXPONENT_RANGE) * self._draw_sign()
                )
            power = self.assign_node(exponent, self._ones)
            return self.assign_node(base, magnitude ** (1 / power)) ** power
        log_size = self._draw_log_uniform(*EXPONENTIAL_ARGUMENT_RANGE)
        if isinstance(base, Constant) and base.name not in self.values:
            power = self.assign_node(exponent, self._draw_ratio())
            rate = self._rng.choice([-1, 1], self._shape) * log_size / self.draw_magnitude(power)
            return self._set_constant(base.name, np.exp(rate)) ** power
        bases = self.assign_node(base, self._draw_ratio())
        logs = np.log(self.draw_magnitude(bases))
        logs = np.where(logs != 0, logs, 1.0)
        return bases ** self.assign_node(
            exponent, log_size / np.abs(logs), np.log(magnitude) / logs
        )

    def _assign_argument(self, function: str, argument: Expression, magnitude: Array) -> Array:
        if function in ("sqrt", "abs"):
            return self.assign_node(argument, magnitude ** (2 if function == "sqrt" else 1))
        if function == "exp":
            size = self._draw_log_uniform(*EXPONENTIAL_ARGUMENT_RANGE)
            return self.assign_node(argument, size, np.log(magnitude))
        if function in PERIODIC_FUNCTIONS:
            nyquist_phase = np.pi * self._problem.targets.shape[1]
            return self.assign_node(argument, self._draw_log_uniform(1.0, nyquist_phase))
        size = self._draw_log_uniform(*DEFAULT_ARGUMENT_RANGE)
        if function == "log" and self._probes and not collect_variables([argument]):
            # As in `log(k) - log(x)`, the constant may have an input's unit.
            input_size = self.draw_magnitude(np.hstack([*self._probes.values()]))
            size = size * np.where(self._draw_mask(0.5), input_size, 1.0)
        return self.assign_node(argument, size)

    def _sort_operands(self, operands: Iterator[_Operand]) -> list[_Operand]:
        """Order operands so that those which can adapt to the others come last."""
        return sorted(
            operands,
            key=lambda operand: (self._has_free_scale(operand[0]), self._rank(operand[0])),
        )

    def _rank(self, node: Expression) -> int:
        if collect_constants([node]).keys() <= self.values.keys():
            return 0
        return 1 if collect_variables([node]) else 3 if isinstance(node, Constant) else 2

    def _has_free_scale(self, node: Expression) -> bool:
        """Return whether the unassigned constants can give `node` any magnitude."""
        match node:
            case Constant(name, _):
                return name not in self.values
            case Negation(argument) | Call("sqrt" | "abs", argument) | Operation("**", argument, _):
                return self._has_free_scale(argument)
            case Operation("+" | "-", left, right):
                return self._has_free_scale(left) and self._has_free_scale(right)
            case Operation(_, left, right):
                return self._has_free_scale(right) or self._has_free_scale(left)
        return False

    def _set_constant(self, name: str, values: Array) -> Array:
        """Assign `values` unless the constant has some, and redraw those outside its bounds."""
        if name not in self.values:
            index = self._problem.names.index(name)
            lower, upper = self._problem.lower_bounds[index], self._problem.upper_bounds[index]
            if np.isfinite(upper - lower):
                inside = self._rng.uniform(lower, upper, self._shape)
                if lower > 0:
                    log_uniform = self._draw_log_uniform(lower, upper)
                    inside = np.where(self._draw_mask(0.5), inside, log_uniform)
            else:
                inside = lower + np.abs(values) if np.isfinite(lower) else upper - np.abs(values)
            self.values[name] = np.where((values < lower) | (values > upper), inside, values)
        return self.values[name]

    def _draw_probe(self, values: Array) -> Array:
        return np.take_along_axis(values, self._rng.integers(values.shape[1], size=self._shape), 1)

    def _draw_mask(self, probability: float) -> Array:
        return self._rng.random(self._shape) < probability

    def _draw_sign(self) -> Array:
        return np.where(self._allows_negative & self._draw_mask(0.5), -1.0, 1.0)

    def _draw_ratio(self) -> Array:
        return np.exp(self._rng.normal(0.0, self._log_ratio_std))

    def _draw_log_uniform(self, low: float, high: float) -> Array:
        return np.exp(self._rng.uniform(np.log(low), np.log(high), self._shape))


def _draw_probe_rows(targets: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw rows, about half of them in proportion to their deviation, so that peaks are probed."""
    deviations = np.nan_to_num(np.abs(targets - np.nanmedian(targets, axis=1, keepdims=True)))
    totals = deviations.sum(axis=1, keepdims=True)
    odds = (deviations / np.where(totals > 0, totals, 1.0)).mean(axis=0) + 1 / targets.shape[1]
    return rng.choice(len(odds), (count, PROBE_COUNT), p=odds / odds.sum())
