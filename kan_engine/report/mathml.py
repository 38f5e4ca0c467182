"""Typeset a formula's Python syntax as MathML, which browsers render without a script or a font."""

import ast
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from kan_engine.report.elements import create_element

_OPERATORS = {ast.Add: "+", ast.Sub: "−", ast.Mult: "·"}
_SUM, _PRODUCT, _ATOM = range(3)
"""Levels of precedence."""


def typeset_equation(name: str, text: str, symbols: Mapping[str, str], time: str | None) -> Element:
    """Return `name = text`, or with a `time`, the equation of the rate of `name`.

    Args:
        text: An expression as the engine prints it.
        symbols: The column behind each symbol that is not a column's name.
    """
    left = _create_identifier(name)
    if time is not None:
        differentials = (
            _create_row(_create_upright("d"), _create_identifier(n)) for n in (name, time)
        )
        left = create_element("mfrac", *differentials)
    right = _Typesetter(symbols).convert_node(ast.parse(text, mode="eval").body, _SUM)
    return create_element("math", _create_row(left, _create_operator("="), right), display="block")


class _Typesetter:
    def __init__(self, symbols: Mapping[str, str]) -> None:
        self._symbols = symbols

    def convert_node(self, node: ast.expr, min_precedence: int) -> Element:
        element, precedence = self._convert_bare(node)
        return element if precedence >= min_precedence else _enclose(element)

    def _convert_bare(self, node: ast.expr) -> tuple[Element, int]:
        convert = self.convert_node
        match node:
            case ast.Name(id=name):
                return _create_identifier(self._symbols.get(name, name)), _ATOM
            case ast.Constant(value=int() | float() as value):
                return _convert_number(value)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return _create_row(_create_operator("−"), convert(operand, _PRODUCT)), _PRODUCT
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return create_element("mfrac", convert(left, _SUM), convert(right, _SUM)), _PRODUCT
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                return create_element("msup", convert(left, _ATOM), convert(right, _SUM)), _PRODUCT
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                level = _PRODUCT if isinstance(operator, ast.Mult) else _SUM
                right_level = _SUM if isinstance(operator, ast.Add) else _PRODUCT
                if isinstance(right, ast.UnaryOp):
                    right_level = _ATOM
                sign = _create_operator(_OPERATORS[type(operator)])
                return _create_row(convert(left, level), sign, convert(right, right_level)), level
            case ast.Call(func=ast.Name(id="sqrt"), args=[argument]):
                return create_element("msqrt", convert(argument, _SUM)), _PRODUCT
            case ast.Call(func=ast.Name(id=name), args=[argument]):
                return _create_row(_create_upright(name), _enclose(convert(argument, _SUM))), _ATOM
        return create_element("mtext", ast.unparse(node)), _SUM


def _convert_number(value: float) -> tuple[Element, int]:
    mantissa, _, exponent = repr(value).partition("e")
    number = create_element("mn", mantissa.removesuffix(".0"))
    if not exponent:
        return number, _ATOM
    parts = (create_element("mn", text.replace("-", "−")) for text in ("10", str(int(exponent))))
    return _create_row(number, _create_operator("×"), create_element("msup", *parts)), _PRODUCT


def _enclose(element: Element) -> Element:
    return _create_row(_create_operator("("), element, _create_operator(")"))


def _create_row(*children: Element) -> Element:
    return create_element("mrow", *children)


def _create_operator(symbol: str) -> Element:
    return create_element("mo", symbol)


def _create_identifier(name: str) -> Element:
    return create_element("mi", name)


def _create_upright(name: str) -> Element:
    return create_element("mi", name, mathvariant="normal")
