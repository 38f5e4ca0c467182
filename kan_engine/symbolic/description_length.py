"""The description length of a form in nats, which is the search's negative log prior."""

import math
from dataclasses import dataclass, replace

from kan_engine.symbolic.dimensions import Dimensions
from kan_engine.symbolic.forms import Factor, Form, Product
from kan_engine.symbolic.simple_numbers import recognize_number

FITTED_NUMBER_LENGTH = 4.5
DIMENSIONAL_CONSTANT_LENGTH = 2.5
"""Added for a constant that needs a unit: a scale that none of the columns provides."""
TERM_LENGTH = 0.7
BRACKET_LENGTH = 1.0
POWER_LAW_DISCOUNT = 2.5
"""For each fitted exponent of a product after the first: empirical laws fit all of theirs."""
REPEAT_DISCOUNT = 0.5
"""The factor on the length of a nested sum whose structure occurs earlier in the form."""

_FUNCTION_LENGTHS = {"exp": 2.0, "sin": 2.2, "cos": 2.2, "log": 2.8, "tanh": 3.5}
_DEFAULT_FUNCTION_LENGTH = 4.5
_TYPICAL_POWER = 2.5
_MAX_COMMON_POWER = 4
"""A sum to a higher fixed power costs as much extra as if the power were fitted."""
_POWER_LENGTHS = {1.0: 0.0, 2.0: 1.0, 0.5: 1.8, 3.0: 2.2, 4.0: 3.0, 1.5: 3.5}


@dataclass(frozen=True)
class DescriptionLength:
    """The length of each element of a form."""

    input_length: float
    division_length: float = 0.4
    nonlinearity_length: float = 0.0
    """Added for a power above 1 or a function; more for a root or a function's fitted scale."""
    factoring_length: float = 0.0
    """Added for a bracket that could be multiplied out."""
    free_power_length: float = FITTED_NUMBER_LENGTH + 1
    high_power_length: float = 0.0
    """Added for each factor of e by which a fitted exponent exceeds the typical range."""
    nesting_length: float = 0.0
    """Added for a function or a fractional power inside the argument of another."""
    dimensions: Dimensions | None = None

    @classmethod
    def for_inputs(cls, count: int) -> "DescriptionLength":
        return cls(0.8 + 0.6 * math.log(max(count, 1)))

    @classmethod
    def for_table(cls, count: int) -> "DescriptionLength":
        """Return the prior for measured laws: fitted exponents are common, and nesting is rare."""
        return replace(
            cls.for_inputs(count), free_power_length=4.8, high_power_length=2.0, nesting_length=2.5
        )

    def measure_formula(self, form: Form) -> float:
        """Measure a form of the whole target. A coefficient with a unit is a fitted one."""
        if not self.dimensions:
            return self.measure_form(form)
        unit_count = len(self.dimensions.find_dimensional_terms(form))
        unfrozen = self.dimensions.unfreeze_dimensional_terms(form)
        return self.measure_form(unfrozen) + DIMENSIONAL_CONSTANT_LENGTH * unit_count

    def measure_form(self, form: Form, seen: set[object] | None = None) -> float:
        seen = set() if seen is None else seen
        total = 0.0
        for factors, coefficient, free in form:
            total += TERM_LENGTH + self.measure_product(factors, seen)
            total += FITTED_NUMBER_LENGTH if free else measure_number(coefficient)
        return total

    def measure_product(self, factors: Product, seen: set[object] | None = None) -> float:
        seen = set() if seen is None else seen
        total = 0.0
        for factor in factors:
            total += (
                self._measure_free_power(factor)
                if factor.free
                else self.measure_power(factor.power)
            )
            if factor.terms and not factor.free and abs(factor.power) > _MAX_COMMON_POWER:
                total += self._measure_high_power(factor)
            total += self._measure_nested(factor, seen) if factor.terms else self.input_length
        if len(factors) > 1:
            total -= POWER_LAW_DISCOUNT * count_discounted_powers(factors)
        return total

    def measure_power(self, power: float) -> float:
        if power == 1:
            return 0.0
        default_length = 2.5 + math.log1p(abs(power)) + (power != int(power))
        extra = self.division_length * (power < 0)
        extra += self.nonlinearity_length * (2 if power != int(power) else abs(power) > 1)
        return _POWER_LENGTHS.get(abs(power), default_length) + extra

    def _measure_free_power(self, factor: Factor) -> float:
        length = self.free_power_length + 2 * self.nonlinearity_length
        return length + self._measure_high_power(factor)

    def _measure_high_power(self, factor: Factor) -> float:
        # A sum to a high power approximates an exponential, by constants that nearly cancel.
        excess = max(abs(factor.power) / _TYPICAL_POWER, 1.0)
        return self.high_power_length * math.log(excess) * (1 + bool(factor.terms))

    def _measure_nested(self, factor: Factor, seen: set[object]) -> float:
        structure = tuple(term.factors for term in factor.terms)
        inner = self.measure_form(factor.terms, seen) * (
            REPEAT_DISCOUNT if structure in seen else 1.0
        )
        seen.add(structure)
        if self.nesting_length and (factor.function or factor.power % 1):
            nested = (f for term in factor.terms for f in term.factors if f.terms)
            inner += self.nesting_length * sum(map(_is_transcendental, nested))
        if not factor.function:
            return BRACKET_LENGTH + inner + self.factoring_length * (factor.power == 1)
        has_free_coefficient = any(term.free for term in factor.terms)
        call_length = _FUNCTION_LENGTHS.get(
            factor.function, _DEFAULT_FUNCTION_LENGTH
        ) + self.nonlinearity_length * (3 if has_free_coefficient else 1)
        return call_length + inner - TERM_LENGTH


def _is_transcendental(factor: Factor) -> bool:
    """Return whether `factor` has a function, or a sum raised to a fitted power."""
    nested = (f for term in factor.terms for f in term.factors if f.terms)
    return bool(factor.function) or factor.free or any(map(_is_transcendental, nested))


def count_discounted_powers(factors: Product) -> int:
    """Return the number of inputs with a fitted exponent in the product, after the first."""
    return max(sum(factor.free and not factor.terms for factor in factors) - 1, 0)


def measure_number(value: float) -> float:
    if abs(value) == 1:
        return 0.5
    simple = recognize_number(abs(value))
    return min(simple.cost, FITTED_NUMBER_LENGTH) if simple else FITTED_NUMBER_LENGTH
