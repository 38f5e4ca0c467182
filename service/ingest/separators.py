"""Split lines into cells, and detect the separator."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from service.ingest.limits import MAX_LINE_CHARACTERS
from service.ingest.rows import classify_cell

if TYPE_CHECKING:
    from _csv import Reader

SPACES = " "
"""The separator that stands for any run of spaces and tabs."""
ALIGNED = "  "
"""The separator that stands for two spaces or more, so that cells may contain single ones."""

_SEPARATORS = ("\t", ";", "|", ",", SPACES, ALIGNED)
_WIDE_GAP = re.compile(r"[ \t]{2,}|\t")
_CONTAINS_NUMBER = re.compile(r"(^|[\s,;|])[-+]?[0-9][0-9.]*($|[\s,;|])")
_TOKEN = re.compile(r"[^\s,;|()]+")
_NUMERIC_TOKEN = re.compile(r'"?[-+]?\.?[0-9]')
# Numbers in parentheses are the components of a vector: 0.5 (2.76 0.247 0.683).
_VECTOR_LINE = re.compile(r"(?=.*\([^\s()]++\s++[^\s()])[-+.0-9eE\s()]++")
_SCORED_LINE_COUNT = 10
_HEADER_LINE_COUNT = 3
_SCORED_CELL_COUNT = 200

csv.field_size_limit(MAX_LINE_CHARACTERS)


class _Score(NamedTuple):
    """How well a separator splits some lines. Greater is better."""

    is_rectangular: bool = False
    has_header: bool = False
    non_text_fraction: float = -1.0
    has_several_columns: bool = False


def split_lines(lines: Iterable[str], separator: str) -> Reader:
    """Split lines into rows of cells. A quoted cell may span lines, except between spaces."""
    if separator == ALIGNED:
        lines, separator = (_WIDE_GAP.sub("\t", _close_quotes(line)) for line in lines), "\t"
    elif separator == SPACES:
        lines = (_close_quotes(_flatten_vectors(line)).replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _flatten_vectors(line: str) -> str:
    if "(" in line and _VECTOR_LINE.fullmatch(line):
        return line.replace("(", " ").replace(")", " ")
    return line


def _close_quotes(line: str) -> str:
    """Trim `line`, and keep an unmatched quote in prose from consuming the lines below it."""
    line = line.strip()
    if '"' in line and line.count('"') % 2:
        line = re.sub(r'(?<!\S)"', "'", line)
    return line + "\n"


def detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that gives rows of equal width, a header to match, and least text."""
    if lines and (declaration := re.fullmatch(r'"?sep=([\t!#-~])"?\n', lines[0])):
        return declaration[1]
    lines = [line for line in lines if line.strip(" \t,;|\n") and not line.startswith("# ")]
    if separator := _find_uniform_separator(lines):
        return separator
    tail = lines[-_SCORED_LINE_COUNT:]
    candidates = _list_candidates(tail)
    if len(candidates) == 1 and all(candidates[0] in line for line in tail):
        return candidates[0]
    separator, score = _select_separator(lines[:_SCORED_LINE_COUNT], lines[1:] or lines)
    # The first lines may be a preamble, and the last ones a trailer.
    start, stop = _find_numeric_lines(lines)
    is_main_block = stop - start >= _SCORED_LINE_COUNT or stop == len(lines)
    if stop - start > 1 and (is_main_block or SPACES in separator or not score.is_rectangular):
        lines_above = lines[max(start - _HEADER_LINE_COUNT, 0) : start]
        block_separator, block_score = _select_separator(lines_above, lines[start:stop])
        if block_score.is_rectangular:
            return block_separator
    return separator


def _find_uniform_separator(lines: Sequence[str]) -> str | None:
    """Return the first mark that occurs equally often in a header and in every line below it."""
    for mark in (mark for mark in _SEPARATORS if SPACES not in mark):
        counts = [line.count(mark) for line in lines]
        start = next((i for i, count in enumerate(counts[:_HEADER_LINE_COUNT]) if count), None)
        if start is not None and len(set(counts[start:])) == 1:
            header = lines[start].split(mark)
            if all(_could_be_names([cell]) and cell.strip() for cell in header):
                return mark
    return None


def _list_candidates(lines: Sequence[str]) -> list[str]:
    text = "".join(lines)
    candidates = [mark for mark in _SEPARATORS if mark in text or (mark == SPACES and "\t" in text)]
    if len(candidates) != 1 or candidates == [SPACES]:
        # Last, a separator that does not occur: the file may have one column.
        candidates.append(";" if "," in text and ";" not in text else ",")
    return candidates


def _find_numeric_lines(lines: Sequence[str]) -> tuple[int, int]:
    """Return the index range of the longest run of lines that consist mostly of numbers."""

    def is_numeric(index: int) -> bool:
        tokens = _TOKEN.findall(lines[index][:200])
        return 2 * sum(bool(_NUMERIC_TOKEN.match(token)) for token in tokens) > len(tokens)

    runs = [list(run) for is_match, run in groupby(range(len(lines)), is_numeric) if is_match]
    longest = max(reversed(runs), key=len, default=None)
    return (longest[0], longest[-1] + 1) if longest else (0, 0)


def _select_separator(header_lines: Sequence[str], body: Sequence[str]) -> tuple[str, _Score]:
    candidates = _list_candidates(body[-_SCORED_LINE_COUNT:])
    scores = {mark: _score_separator(header_lines, body, mark) for mark in candidates}
    separator = max(scores, key=scores.__getitem__)
    return separator, scores[separator]


def _score_separator(header_lines: Sequence[str], body: Sequence[str], separator: str) -> _Score:
    # Only a quoted cell can span lines, which requires splitting from the start.
    is_quoted = SPACES not in separator and any('"' in line for line in body)
    lines = body if is_quoted else body[-_SCORED_LINE_COUNT:]
    rows = list(split_lines(lines, separator))[-_SCORED_LINE_COUNT:] or [[]]
    width, row_count = Counter(map(len, rows)).most_common(1)[0]
    types = Counter(classify_cell(c.strip()) for row in rows for c in row[:_SCORED_CELL_COUNT])
    if SPACES in separator and not types["value"]:
        return _Score()
    min_width = width - (rows[-1][-1:] == [""])
    # Instruments name a last column for comments, which most rows omit.
    max_width = width + (separator == "\t" and width > 1)
    has_header = any(
        min_width <= len(row) <= max_width and _could_be_names(row)
        for row in split_lines(header_lines, separator)
    )
    return _Score(
        is_rectangular=2 * row_count > len(rows) and (width > 1 or types["value"] > 0),
        has_header=has_header,
        non_text_fraction=1 - types["text"] / max(types.total(), 1),
        has_several_columns=width > 1,
    )


def _could_be_names(row: Sequence[str]) -> bool:
    cells = row[:_SCORED_CELL_COUNT]
    return 2 * sum(map(_contains_value, cells)) < len(cells)


def _contains_value(cell: str) -> bool:
    return bool(_CONTAINS_NUMBER.search(cell)) or classify_cell(cell.strip()) == "value"
