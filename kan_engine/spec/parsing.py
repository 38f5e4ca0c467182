"""An allow-list parser from user text to an expression tree. The text is never executed."""

import ast
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kan_engine.spec.base import InputError
from kan_engine.spec.expression import (
    PI,
    PRIMITIVES,
    TYPED_FUNCTIONS,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Operator,
    Variable,
    get_children,
    iter_nodes,
)

MAX_CHARACTERS = 50_000
MAX_DEPTH = 200
MAX_NODES = 50_000
MAX_UNGROUPED_OPERANDS = 100
GROUP_SIZE = 32

_OPERATORS: dict[type[ast.operator], Operator] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
}
_ALIASES = {"ln": "log", "Abs": "abs"} | {entry.numpy: name for name, entry in PRIMITIVES.items()}
_QUOTED_OR_WORD = re.compile(r"`([^`]*)`|\w+")

type Macro = Callable[[Sequence[Expression]], Expression]
"""A function of any number of arguments that is expanded while parsing, such as `diff`."""


def assign_symbols(columns: Iterable[str]) -> dict[str, str]:
    """Return a distinct Python identifier for each column, which is its name if that is valid."""
    columns = tuple(columns)
    symbols = {name: name for name in columns if _is_valid_symbol(name)}
    taken = set(symbols)
    for name in columns:
        if name in symbols:
            continue
        letters = (
            c if f"_{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", name)
        )
        stem = unicodedata.normalize("NFKC", "_".join("".join(letters).split()))
        stem = stem if stem.isidentifier() else f"x_{stem}"
        symbol, count = stem if _is_valid_symbol(stem) else f"{stem}_", 1
        while symbol in taken:
            count += 1
            symbol = f"{stem}_{count}"
        symbols[name] = symbol
        taken.add(symbol)
    return {name: symbols[name] for name in columns}


def _is_valid_symbol(name: str) -> bool:
    reserved = keyword.iskeyword(name) or name in PRIMITIVES or name == "pi"
    # Python normalises identifiers, so a micro sign would come back as a Greek mu.
    return name.isidentifier() and not reserved and unicodedata.is_normalized("NFKC", name)


def parse_expression(
    text: str,
    columns: Iterable[str],
    constants: Mapping[str, float] | None = None,
    macros: Mapping[str, Macro] | None = None,
) -> Expression:
    """Read Python arithmetic, with `^` also a power, or raise `InputError`.

    A column is written as its name, its symbol, or its name between backticks. Any other name is
    a constant to be fitted, which starts at its value in `constants`, or at 1.
    """
    if len(text) > MAX_CHARACTERS:
        raise _make_parse_error(
            text, f"has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    symbols = assign_symbols(columns)

    def replace_with_symbol(match: re.Match[str]) -> str:
        word, quoted = match[0], match[1]
        if quoted is None:
            is_function = word in PRIMITIVES or word == "pi" or word[0].isdigit()
            return word if is_function else symbols.get(word, word)
        if quoted not in symbols:
            raise _make_parse_error(text, f"names {quoted!r}, which is not one of its columns")
        return f" {symbols[quoted]} "

    source = " ".join(_QUOTED_OR_WORD.sub(replace_with_symbol, text).replace("^", "**").split())
    if invalid_character := re.search(r"[#'\"\\]", source):
        raise _make_parse_error(
            text, f"holds {invalid_character[0]!r}. Put such a column's name between backticks"
        )
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        raise _make_parse_error(
            text,
            "is not valid arithmetic. Write each product with *, close each bracket, and put a "
            "column name with spaces or signs between backticks",
        ) from None
    except (RecursionError, MemoryError):
        raise _make_parse_error(
            text, "is too long or too deeply nested to parse. Shorten it"
        ) from None
    columns_by_symbol = {symbol: name for name, symbol in symbols.items()}
    return (
        _AstConverter(text, columns_by_symbol, constants or {}, macros or {})
        .convert_node(tree, depth=1)
        .expression
    )


def measure_tree(expression: Expression, max_size: int) -> tuple[int, int]:
    """Return the node count and the height of a tree, visiting at most `max_size` nodes."""
    size, height, stack = 0, 0, [(expression, 1)]
    while stack and size < max_size:
        node, depth = stack.pop()
        size, height = size + 1, max(height, depth)
        stack.extend((child, depth + 1) for child in get_children(node))
    return size, height


class _Subtree(NamedTuple):
    expression: Expression
    size: int = 1
    height: int = 1


type _Chain = list[tuple[bool, _Subtree]]
"""The operands of a sum or product, each with whether it is subtracted or divided by."""


@dataclass(frozen=True)
class _AstConverter:
    text: str
    columns: Mapping[str, str]
    constants: Mapping[str, float]
    macros: Mapping[str, Macro]

    def convert_node(self, node: ast.expr, depth: int) -> _Subtree:
        """Convert `node`. `depth` bounds this recursion, and `height` that of the tree's users."""
        if depth > MAX_DEPTH or (subtree := self._convert(node, depth + 1)).height > MAX_DEPTH:
            raise _make_parse_error(self.text, f"nests more than {MAX_DEPTH} deep")
        if subtree.size > MAX_NODES:
            raise _make_parse_error(self.text, f"expands to more than {MAX_NODES:,} operations")
        return subtree

    def _convert(self, node: ast.expr, depth: int) -> _Subtree:
        match node:
            case ast.Constant(value=int(value) | float(value)) if not isinstance(value, bool):
                if not abs(value) <= math.nextafter(math.inf, 0):
                    raise _make_parse_error(
                        self.text, "holds a number too large for floating point"
                    )
                return _Subtree(Number(float(value)))
            case ast.Name(id=name):
                return _Subtree(self._convert_name(name))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.convert_node(operand, depth)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                inner = self.convert_node(operand, depth)
                if isinstance(inner.expression, Number):
                    return _Subtree(Number(-inner.expression.value))
                return _Subtree(Negation(inner.expression), inner.size + 1, inner.height + 1)
            case ast.BinOp(left, ast.Pow(), right):
                return _apply_operator(
                    "**", self.convert_node(left, depth), self.convert_node(right, depth)
                )
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return self._read_chain(node, ("+", "-"), depth)
            case ast.BinOp(op=ast.Mult() | ast.Div()):
                return self._read_chain(node, ("*", "/"), depth)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in self.macros:
                result = self.macros[name]([self.convert_node(a, depth).expression for a in args])
                return _Subtree(result, *measure_tree(result, MAX_NODES + 1))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]):
                return self._convert_call(name, self.convert_node(argument, depth))
        raise _make_parse_error(
            self.text,
            "may hold only numbers, names, + - * / ** and functions of one argument",
        )

    def _read_chain(
        self, node: ast.expr, operators: tuple[Operator, Operator], depth: int
    ) -> _Subtree:
        """Read a flat sum or product. A long one is regrouped, so that its tree stays shallow."""
        chain: _Chain = []
        while isinstance(node, ast.BinOp) and _OPERATORS.get(type(node.op)) in operators:
            chain.append(
                (_OPERATORS[type(node.op)] == operators[1], self.convert_node(node.right, depth))
            )
            node = node.left
        chain = [(False, self.convert_node(node, depth)), *reversed(chain)]
        while len(chain) > MAX_UNGROUPED_OPERANDS:
            groups = (chain[i : i + GROUP_SIZE] for i in range(0, len(chain), GROUP_SIZE))
            chain = [(group[0][0], _fold_chain(group, operators)) for group in groups]
        return _fold_chain(chain, operators)

    def _convert_name(self, name: str) -> Expression:
        if name in self.columns:
            return Variable(self.columns[name])
        if name in PRIMITIVES:
            raise _make_parse_error(self.text, f"uses the function {name} without an argument")
        return PI if name == "pi" else Constant(name, float(self.constants.get(name, 1.0)))

    def _convert_call(self, name: str, argument: _Subtree) -> _Subtree:
        function = TYPED_FUNCTIONS.get(_ALIASES.get(name, name))
        if function is None:
            raise _make_parse_error(
                self.text, f"calls {name!r}, which is none of {', '.join(TYPED_FUNCTIONS)}"
            )
        # A function that uses its argument twice doubles the tree at each level.
        template = iter_nodes(function(Variable("x")))
        node_count = sum(argument.size if isinstance(node, Variable) else 1 for node in template)
        return _Subtree(function(argument.expression), node_count, argument.height + 1)


def _fold_chain(chain: _Chain, operators: tuple[Operator, Operator]) -> _Subtree:
    """Combine from the left, relative to the first operand's sign: -a + b gives a - b."""
    (first_is_inverse, result), *rest = chain
    for is_inverse, operand in rest:
        result = _apply_operator(operators[is_inverse != first_is_inverse], result, operand)
    return result


def _apply_operator(operator: Operator, left: _Subtree, right: _Subtree) -> _Subtree:
    expression = Operation(operator, left.expression, right.expression)
    return _Subtree(expression, left.size + right.size + 1, max(left.height, right.height) + 1)


def _make_parse_error(text: str, reason: str) -> InputError:
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    return InputError("invalid_expression", f"The expression {shown!r} {reason}.")
