"""An expression as Python text or as LaTeX."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kan_engine.spec.expression import (
    PI,
    PRIMITIVES,
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
)

DISPLAY_DIGITS = 4
_MIN_SCIENTIFIC_VALUE = 1e5
"""From here, a rounded number has scientific notation unless that is longer."""

_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_GREEK = frozenset({
    "alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda",
    "mu", "nu", "xi", "rho", "sigma", "tau", "phi", "chi", "psi", "omega", "Gamma", "Delta",
    "Theta", "Lambda", "Xi", "Sigma", "Phi", "Psi", "Omega",
})  # fmt: skip
_LATEX_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "\n": " "}
)


def to_text(
    expression: Expression,
    symbols: Mapping[str, str],
    *,
    digits: int | None = None,
    use_constant_names: bool = False,
) -> str:
    """Return Python syntax, with each column as its entry in `symbols` (see `assign_symbols`).

    Numbers have full precision, or `digits` significant digits. With `use_constant_names`, fitted
    constants appear by name, so that `parse_expression` returns the same tree.
    """
    return _TextPrinter(symbols, digits, use_constant_names).format_node(expression)


def to_latex(expression: Expression, *, digits: int = DISPLAY_DIGITS) -> str:
    """Return LaTeX for math mode, with the columns' own names."""
    return _LatexPrinter({}, digits, use_constant_names=False).format_node(expression)


def format_latex_name(name: str) -> str:
    """A column's name for math mode: `theta_1` is a letter and an index, `flow rate` is text."""
    stem, _, index = name.partition("_")
    if not index and stem.rstrip("0123456789"):
        stem = name.rstrip("0123456789")
        index = name[len(stem) :]
    is_letter = stem in _GREEK or (len(stem) == 1 and stem.isalpha())
    if not is_letter or (name != stem and not index.isalnum()):
        return rf"\text{{{name.translate(_LATEX_ESCAPES)}}}"
    letter = f"\\{stem}" if stem in _GREEK else stem
    return f"{letter}_{{{index}}}" if index else letter


@dataclass(frozen=True)
class _TextPrinter:
    symbols: Mapping[str, str]
    digits: int | None
    use_constant_names: bool

    def format_node(self, node: Expression, min_precedence: int = _SUM) -> str:
        """Format `node`, in parentheses if its precedence is below `min_precedence`."""
        if (positive := self._strip_minus(node)) is not None:
            text, precedence = f"-{self.format_node(positive, _PRODUCT)}", _SUM
        else:
            text, precedence = self._format_unsigned(node)
        return text if precedence >= min_precedence else self.parenthesize(text)

    def _strip_minus(self, node: Expression) -> Expression | None:
        match node:
            case Negation(argument):
                return argument
            case Constant() if self.use_constant_names:
                return None
            case Number(value) | Constant(_, value) if math.copysign(1, value) < 0:
                return Number(-value)
            case Operation("*" | "/" as operator, left, right):
                positive = self._strip_minus(left)
                return positive and Operation(operator, positive, right)
        return None

    def _format_unsigned(self, node: Expression) -> tuple[str, int]:
        match node:
            case Variable(name):
                return self.format_variable(name), _ATOM
            case Constant(name, _) if self.use_constant_names:
                return name, _ATOM
            case Number(value) | Constant(_, value):
                return self.format_number(value)
            case Call(function, argument):
                return self.format_call(function, self.format_node(argument)), _ATOM
            case Operation("+" | "-" as sign, left, right):
                if (positive := self._strip_minus(right)) is not None:
                    sign, right = "-" if sign == "+" else "+", positive
                return f"{self.format_node(left)} {sign} {self.format_node(right, _PRODUCT)}", _SUM
            case Operation("*", Number(value) | Constant(_, value), right) if self._is_one(value):
                return self.format_node(right, _PRODUCT), _PRODUCT
            case Operation("*", left, right):
                return self.format_product(self.format_node(left, _PRODUCT), right), _PRODUCT
            case Operation("/", left, right):
                return self.format_quotient(left, right), _PRODUCT
            case Operation(_, left, right):
                return self.format_power(self.format_node(left, _ATOM), right), _POWER
        raise TypeError(f"{node!r} is not an expression.")

    def _is_one(self, value: float) -> bool:
        """Return whether `value` is displayed as 1, so that it can be omitted as a factor."""
        return (
            bool(self.digits)
            and not self.use_constant_names
            and self.format_number(value)[0] == "1"
        )

    def parenthesize(self, text: str) -> str:
        return f"({text})"

    def format_variable(self, name: str) -> str:
        return self.symbols[name]

    def format_number(self, value: float) -> tuple[str, int]:
        if value == PI.value:
            return "pi", _ATOM
        rounded = float(f"{value:.{self.digits}g}" if self.digits else value)
        text = repr(rounded).removesuffix(".0")
        if self.digits and rounded >= _MIN_SCIENTIFIC_VALUE:
            text = min(np.format_float_scientific(rounded, trim="-"), text, key=len)
        return text, _ATOM

    def format_call(self, function: str, argument: str) -> str:
        return f"{function}({argument})"

    def format_product(self, left: str, right: Expression) -> str:
        return f"{left}*{self.format_node(right, _POWER)}"

    def format_quotient(self, left: Expression, right: Expression) -> str:
        return f"{self.format_node(left, _PRODUCT)}/{self.format_node(right, _POWER)}"

    def format_power(self, base: str, exponent: Expression) -> str:
        return f"{base}**{self.format_node(exponent, _ATOM)}"


class _LatexPrinter(_TextPrinter):
    def parenthesize(self, text: str) -> str:
        return rf"\left({text}\right)"

    def format_variable(self, name: str) -> str:
        return format_latex_name(name)

    def format_number(self, value: float) -> tuple[str, int]:
        text, _ = super().format_number(value)
        mantissa, _, exponent = text.partition("e")
        if exponent:
            return rf"{mantissa} \cdot 10^{{{int(exponent)}}}", _PRODUCT
        return r"\pi" if text == "pi" else text, _ATOM

    def format_call(self, function: str, argument: str) -> str:
        return PRIMITIVES[function].latex % argument

    def format_product(self, left: str, right: Expression) -> str:
        factor = self.format_node(right, _PRODUCT)
        return rf"{left} \cdot {factor}" if factor[0].isdigit() else rf"{left} \, {factor}"

    def format_quotient(self, left: Expression, right: Expression) -> str:
        match left, right:
            case Call("log", argument), Call("log", Number(10.0)):
                return rf"\log_{{10}}\left({self.format_node(argument)}\right)"
        return rf"\frac{{{self.format_node(left)}}}{{{self.format_node(right)}}}"

    def format_power(self, base: str, exponent: Expression) -> str:
        return f"{base}^{{{self.format_node(exponent)}}}"
