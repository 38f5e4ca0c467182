"""Units of measurement: their text, from a task's `units` or a header, and their dimensions.

Pint's own parser evaluates arithmetic, so `9**9**9` would never return. Text is parsed here, and
Pint only looks up single names. It is imported on first use.
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.columns import Profile

MAX_UNIT_CHARACTERS = 100
MAX_UNIT_COLUMNS = 4096
MAX_EXPONENT = 12

type Unit = dict[str, float]
"""The exponent of each name, as the user wrote it. A dimensionless number has none."""

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻−", "0123456789--")
_NUMBER = r"[-+]?\d+(?:\.\d+)?"
_TOKEN = re.compile(
    r"\s*(?:(?P<operator>[*·⋅./(])"
    r"|(?P<operand>1(?![\d.])|\)|%|‰|°?[^\W\d]+|°)"
    rf"(?:(?:\s*(?:\*\*|\^)\s*)?(?P<power>{_NUMBER})"
    rf"|\s*(?:\*\*|\^)\s*\((?P<numerator>{_NUMBER})(?:/(?P<denominator>[1-9]\d*))?\))?)"
)
_HEADER_UNIT = re.compile(r"\S.*?(?:\[(?P<square>[^\[\]]+)\]|\((?P<round>(?:[^()]|\([^()]*\))+)\))")
_ALIASES = {"°C": "degC", "°F": "degF", "°": "degree", "%": "percent", "‰": "permille"}
_DIMENSIONLESS_TEXTS = frozenset({"", "-", "dimensionless"})


class UnitFields(Spec):
    """The field of a task whose columns are physical quantities."""

    units: dict[ColumnName, Annotated[str, Field(max_length=MAX_UNIT_CHARACTERS)]] = Field(
        default_factory=dict, max_length=MAX_UNIT_COLUMNS
    )
    """Such as `{"speed": "m/s"}`, or `"1"` for none. Default: from a header, as in `u (m/s)`."""

    def check_units(self, profile: Profile) -> None:
        """Raise `InputError` unless `units` maps number columns to readable units."""
        for name, text in self.units.items():
            profile.get_number_column(name)
            try:
                parse_unit(text)
            except ValueError as error:
                raise InputError(
                    "invalid_unit", f'"units" gives {text!r} for {name!r}, but {error}.'
                ) from None

    def resolve_units(self, columns: Iterable[str]) -> tuple[dict[str, Unit], list[str]]:
        """Return the unit of each of `columns` that has one, and notices of unreadable headers."""
        units, notices = {}, []
        for name in columns:
            if (text := self.units.get(name, _find_header_unit(name))) is not None:
                try:
                    units[name] = parse_unit(text)
                except ValueError as error:
                    notices.append(
                        f'The header {name!r} gives no unit, as {error}. Set it in "units".'
                    )
        return units, notices


class BaseUnit(NamedTuple):
    """A unit in terms of SI base units."""

    log_factor: float
    dimensions: Mapping[str, float]


def parse_unit(text: str) -> Unit:
    """Read a product of powers such as `kg/(m s^2)` or `W m-2`, or raise `ValueError`."""
    if len(text) > MAX_UNIT_CHARACTERS:
        raise ValueError(f"a unit has at most {MAX_UNIT_CHARACTERS} characters")
    text = text.translate(_SUPERSCRIPTS).strip()
    if text in _DIMENSIONLESS_TEXTS:
        return {}
    # Each open bracket has its product so far and the sign of its own exponent.
    stack: list[tuple[Unit, int]] = [({}, 1)]
    position, sign, expects_operand = 0, 1, True
    while match := _TOKEN.match(text, position):
        operator, operand = match["operator"], match["operand"]
        needs_operand_before = operand == ")" or operator not in (None, "(")
        if (expects_operand and needs_operand_before) or (operand == ")" and len(stack) == 1):
            break
        position, expects_operand = match.end(), bool(operator)
        if operator == "(":
            stack.append(({}, sign))
        elif operand:
            unit, sign = (
                stack.pop() if operand == ")" else ({} if operand == "1" else {operand: 1.0}, sign)
            )
            power = float(match["power"] or match["numerator"] or 1) / int(
                match["denominator"] or 1
            )
            stack[-1] = multiply_units(stack[-1][0], unit, sign * power), stack[-1][1]
        # A space binds tighter than a slash, as in J/kg K.
        sign = -1 if operator == "/" else sign if operand else 1
    if position < len(text) or expects_operand or len(stack) > 1:
        raise ValueError(f"{text!r} is not a product of powers of units")
    unit = stack[0][0]
    if any(abs(power) > MAX_EXPONENT for power in unit.values()):
        raise ValueError(f"an exponent of {text!r} exceeds {MAX_EXPONENT}")
    for name in unit:
        _look_up_name(name)
    return unit


def multiply_units[Key](
    first: Mapping[Key, float], second: Mapping[Key, float], power: float = 1.0
) -> dict[Key, float]:
    """Return `first * second**power`."""
    total = dict(first)
    for name, exponent in second.items():
        total[name] = total.get(name, 0.0) + power * exponent
    return {name: exponent for name, exponent in total.items() if abs(exponent) > 1e-9}


def convert_to_base(unit: Unit) -> BaseUnit:
    log_factor, dimensions = 0.0, dict[str, float]()
    for name, power in unit.items():
        base = _look_up_name(name)
        log_factor += power * base.log_factor
        dimensions = multiply_units(dimensions, base.dimensions, power)
    return BaseUnit(log_factor, dimensions)


def format_unit(unit: Unit) -> str:
    """Return text that `parse_unit` and Pint read. Names that cancel, as in J/(N m), give `1`."""
    base = convert_to_base(unit)
    if not base.dimensions and abs(base.log_factor) < 1e-9:
        return "1"

    def format_powers(sign: int) -> list[str]:
        powers = ((name, f"{sign * power:.4g}") for name, power in unit.items() if sign * power > 0)
        return [name if power == "1" else f"{name}**{power}" for name, power in powers]

    numerator, denominator = "*".join(format_powers(1)) or "1", format_powers(-1)
    if len(denominator) > 1:
        return f"{numerator}/({'*'.join(denominator)})"
    return "/".join([numerator, *denominator])


def _find_header_unit(header: str) -> str | None:
    match = _HEADER_UNIT.fullmatch(header[-2 * MAX_UNIT_CHARACTERS :].strip())
    return (match["square"] or match["round"]) if match else None


@lru_cache(maxsize=1024)
def _look_up_name(name: str) -> BaseUnit:
    registry = _load_registry()
    if not (readings := registry.parse_unit_name(_ALIASES.get(name, name))):
        raise ValueError(f"{name!r} is not a known unit")
    prefix, root, _ = min(readings, key=lambda reading: bool(reading[0]))
    zero, one = (registry.Quantity(value, root).to_base_units() for value in (0.0, 1.0))
    if zero.magnitude:
        # Ratios of values on an offset or logarithmic scale (degC, dB) have no physical meaning.
        return BaseUnit(0.0, {prefix + root: 1.0})
    factor = registry.Quantity(1.0, prefix + root).to_base_units().magnitude
    return BaseUnit(math.log(abs(factor)), dict(one.dimensionality))


@cache
def _load_registry() -> Any:
    import pint

    return pint.UnitRegistry()
