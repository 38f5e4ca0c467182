"""A model's formula as text, LaTeX and SymPy."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kansmith.documents import Document, Estimate, Metrics
from kansmith.errors import KansmithError

if TYPE_CHECKING:
    import sympy

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


class Formula(Document):
    """One expression for each target, or for each state's time derivative."""

    expressions: dict[str, str]
    """Python syntax at full precision."""
    display: dict[str, str]
    """The same, rounded to the digits, at least four, that keep its error within 2%."""
    latex: dict[str, str]
    latex_equations: dict[str, str]
    """The same, with left-hand sides."""
    symbols: dict[str, str]
    """Maps a symbol to its column, where the column name is not an identifier."""
    templates: dict[str, str]
    """The expressions with the fitted constants as names."""
    constants: dict[str, Estimate]
    certainty: dict[str, Document]
    """For each form that was searched for: its `probability`, `rivals` and `next_measurement`."""
    by_category: list[Document]
    """For each constant that a category selects: the `column`, and the `constants` by level."""
    units: dict[str, str]
    alternatives: dict[str, list[Document]]
    """Other candidates from the search, smallest first."""
    metrics: Metrics

    def sympy(self, levels: Mapping[str, str] | None = None) -> dict[str, sympy.Expr]:
        """Return SymPy expressions over symbols named as the columns, such as `flow rate`.

        A category appears as 0/1 indicators named like `enzyme = mutant`, unless `levels` selects
        its value: `{"enzyme": "mutant"}`.
        """
        indicators = {
            symbol: value
            for column, level in (levels or {}).items()
            for symbol, value in self._evaluate_indicators(column, str(level)).items()
        }
        variables: dict[str, str | int] = {**self.symbols, **indicators}
        return {
            name: _convert_to_sympy(ast.parse(text, mode="eval").body, variables)
            for name, text in self.expressions.items()
        }

    def _evaluate_indicators(self, column: str, level: str) -> dict[str, int]:
        prefix = f"{column} = "
        indicated = {
            s: n.removeprefix(prefix) for s, n in self.symbols.items() if n.startswith(prefix)
        }
        listed = [
            k for item in self.by_category if item["column"] == column for k in item["constants"]
        ]
        if level not in (known_levels := list(dict.fromkeys([*listed, *indicated.values()]))):
            detail = f"The formula has no level {level!r} of {column!r}. Levels: {known_levels}."
            raise KansmithError("unknown_level", detail)
        return {symbol: int(name == level) for symbol, name in indicated.items()}

    def _repr_latex_(self) -> str:
        rows = r" \\ ".join(self.latex_equations.values())
        return r"$$\begin{gathered}" + rows + r"\end{gathered}$$"


def _convert_to_sympy(node: ast.expr, variables: Mapping[str, str | int]) -> sympy.Expr:
    """Convert the AST directly: `sympify` evaluates code, and reserves `E`, `I` and `N`.

    `variables` maps a name in the text to its column, or to an indicator's value.
    """
    import sympy

    match node:
        case ast.Constant(value=int(value)):
            return sympy.Integer(value)
        case ast.Constant(value=float(value)):
            return sympy.Float(value)
        case ast.Name(id="pi"):
            return sympy.pi
        case ast.Name(id=name):
            variable = variables.get(name, name)
            return sympy.Symbol(variable) if isinstance(variable, str) else sympy.Integer(variable)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_convert_to_sympy(operand, variables))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](
                _convert_to_sympy(left, variables), _convert_to_sympy(right, variables)
            )
        case ast.Call(ast.Name(id=name), [argument], []):
            name = "Abs" if name == "abs" else name
            if name in sympy.functions.__all__:
                return getattr(sympy.functions, name)(_convert_to_sympy(argument, variables))
    raise KansmithError("invalid_formula", f"{ast.unparse(node)!r:.80} is not arithmetic.")
