"""Parse numbers with either decimal mark, thousands separators, and a currency or percent sign."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from kan_engine.data.columns.arrays import try_cast
from kan_engine.spec.columns import DecimalMark

DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
MISSING_MARKERS = frozenset(
    {"", "?", "-", "--", "---", "–", "—", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat"}
    | {"null", "none", "missing", "\\n"}
    # Spreadsheet errors, and NaN as C runtimes print it.
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
    | {"-nan", "+nan", "-nan(ind)", "1.#qnan", "-1.#qnan", "1.#ind", "-1.#ind"}
)
"""Lower-case strings that denote a missing value in number and datetime columns."""

AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
"""Matches 1,234 and 1.234, whose values differ 1000-fold between the two decimal marks."""

_SYMBOL = re.compile("[%$€£¥]")
_THOUSANDS = {".": "[, '’]", ",": "[. '’]"}
# Fortran omits the letter before a three-digit exponent: 2.50000-110.
_FORTRAN_PATTERN = r"[0-9]?\.[0-9]{3,}[+-][1-3][0-9]{2}"
_PATTERNS = {
    mark: rf"^[+-]?(?:(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_THOUSANDS[mark]}[0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eEdD][+-]?[0-9]+)?|(?i:inf|infinity)"
    + (f"|{_FORTRAN_PATTERN})$" if mark == "." else ")$")
    for mark in DECIMAL_MARKS
}
_REGEXES = {mark: re.compile(pattern) for mark, pattern in _PATTERNS.items()}


def is_number(cell: str, mark: DecimalMark | None = None) -> bool:
    """Return whether `cell` is a number with the decimal mark `mark`, or with either if None."""
    if mark:
        return bool(_REGEXES[mark].match(cell))
    if _REGEXES["."].match(cell):
        return True
    stripped = _SYMBOL.sub("", cell).strip().replace("−", "-").replace("\xa0", " ")
    return any(regex.match(stripped) for regex in _REGEXES.values())


def find_symbol(cell: str) -> str:
    """Return the currency or percent sign of a number, or an empty string."""
    match = _SYMBOL.search(cell)
    return match[0] if match and is_number(cell) else ""


def strip_symbol(cells: pa.Array, symbol: str) -> pa.Array:
    """Normalize `cells` to ASCII and strip `symbol`.

    A cell without `symbol` may be in another unit, so it becomes null.
    """
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    if symbol:
        stripped = pc.utf8_trim_whitespace(pc.replace_substring(cells, symbol, ""))
        return pc.if_else(pc.match_substring(cells, symbol), stripped, None)
    return cells


def match_numbers(cells: pa.Array, mark: DecimalMark) -> pa.Array:
    """Return a mask of the stripped cells that are numbers with the decimal mark `mark`."""
    return pc.match_substring_regex(cells, _PATTERNS[mark])


def parse_numbers(cells: pa.Array, mark: DecimalMark) -> pa.Array:
    """Parse stripped cells to float64, null where invalid."""
    with_points = cells
    if mark == ",":
        with_points = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    if (values := try_cast(with_points, pa.float64())) is not None:
        return values
    cells = pc.if_else(match_numbers(cells, mark), cells, None)
    cells = pc.replace_substring(pc.replace_substring_regex(cells, _THOUSANDS[mark], ""), ",", ".")
    # Fortran writes 1.0D+03 and 1.000-103.
    cells = pc.replace_substring_regex(cells, r"([0-9.])(?:[dD]|([+-]))", r"\1e\2")
    return cells.cast(pa.float64())


def parse_percentages(cells: pa.Array, mark: DecimalMark) -> pa.Array:
    """Parse stripped percentages to fractions.

    The exponent is changed in the text, so that 12.3% equals 0.123 exactly.
    """
    exact = parse_numbers(pc.binary_join_element_wise(cells, "e-2", ""), mark)
    if exact.null_count == cells.null_count:
        return exact
    return pc.coalesce(exact, pc.divide(parse_numbers(cells, mark), 100.0))
