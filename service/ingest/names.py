"""Extract column names from a row, and tell names from units and from data."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from service.ingest.blocks import Block
from service.ingest.rows import Cells, Row, classify_cell, get_filled_width

_COMMENT_PREFIX = re.compile(r"^\s*(?:[#%;!*'/]+[LC]?\s+|[#%;!*'/]+)")
_LABEL_PREFIX = re.compile(r"^\s*[A-Za-z_]+(?: [A-Za-z_]+)?\s*[:=]\s*")
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_WORD_WITH_UNIT = re.compile(r"[^\s(\[]+(?: ?(?:\([^()]*\)|\[[^][]*\]| / \S+))?(?=\s|$)")
_WIDE_GAP = re.compile(r"\s{2,}|\t")
_PROSE_WORDS = frozenset({"the", "of", "by", "with", "from", "for", "and", "was", "this", "are"})
_RULE = re.compile(r"[-–—=_+:*#% ]+")

_BASE_UNIT = (
    r"(?:[pnµμumcdhkMG]?(?:m|s|g|l|L|N|Pa|J|W|Wh|Ah|V|A|Hz|K|mol|M|bar|eV|rad|T|F|S|Ω|[oO]hms?)"
    r"|[°º] ?[CFK]?|[dD]eg ?[CF]?|[C%$€£h1#-]|sec|min|hr|d|yr|ppm|ppb|psi|atm|rpm|dBm?|mmHg|bpm"
    r"|ft|in|lbs?|mph|USD|EUR|(?i:n/a|a\.u\.|cps|celsius|kelvin|percent|(?:milli|kilo)?"
    r"(?:unit|second|minute|hour|day|year|volt|amp|ampere|met(?:er|re)|gram|newton|degree)s?))"
    r"(?:\^?-?[1-4²³])?"
)
_UNIT = re.compile(rf"[(\[].*[)\]]|{_BASE_UNIT}(?:[/*·. ]{_BASE_UNIT}){{0,4}}")
_MAX_UNIT_LENGTH = 40

_INDEXED_NAMES = (
    # The pattern, and the column index of its number 0. Grace legends, as GROMACS writes them:
    (re.compile(r'@\s*s(\d+)\s+legend\s+"(.+)"'), 1),
    (re.compile(r"(?i)\W*\s*col(?:umn)?[ .]*(\d+)\s*[:=]\s*(.+)"), -1),
)
_X_AXIS_LABEL = re.compile(r'@\s*xaxis\s+label\s+"(.+)"')


def extract_names(row: Row, block: Block, is_space_separated: bool) -> list[str] | None:
    """Return the names in `row` if they fit the columns of `block`, less any mark or label.

    Where spaces separate the cells, only their number shows which column a name belongs to, so
    it must match exactly.
    """
    if row.is_comment and row.cells[0].startswith("@"):
        return None
    widths = {block.width, max(block.width, block.value_mask.bit_length())}
    if not is_space_separated and (names := _extract_by_position(row, block)):
        return names
    for names in _split_line(row, is_space_separated):
        if len(names) in widths and _are_names(names, block):
            return names
    # R omits the name of its row labels.
    is_numbered = [data_row.cells[0] for data_row in block.rows[:3]] == ["1", "2", "3"][
        : len(block.rows)
    ]
    is_tab_separated = "\t" in (block.rows[0].line or "")
    if (
        is_numbered
        and (is_space_separated or is_tab_separated)
        and not row.is_comment
        and len(row.cells) + 1 in widths
    ):
        names = ["", *row.cells]
        return names if _are_names(names, block) and not _is_prose(row.cells) else None
    return None


def _extract_by_position(row: Row, block: Block) -> list[str] | None:
    names = list(row.cells)
    if row.is_comment:
        names[0] = _COMMENT_PREFIX.sub("", names[0])
        names = names[1:] if not names[0] and get_filled_width(names) > block.width else names
        if get_filled_width(names) != max(block.width, block.filled_mask.bit_length()):
            return None
    elif row.has_label:
        return None
    # A title has one cell, in the first column.
    later_columns = block.filled_mask & ~block.first_column_mask
    is_title = block.column_count > 1 and not row.text_mask & later_columns
    fits = len(names) >= block.width and not is_title and _are_names(names, block)
    return names if fits else None


def _split_line(row: Row, is_space_separated: bool) -> Iterator[list[str]]:
    """Yield the ways to split a line into names. It may not be separated as the data is."""
    if row.line is None:
        return
    line = row.line.strip()
    line = _COMMENT_PREFIX.sub("", line) if row.is_comment else line
    line = line[1:-1] if line.count('"') == 2 and line[0] == line[-1] == '"' else line
    unlabelled = _LABEL_PREFIX.sub("", line)
    for text in dict.fromkeys((unlabelled, line.strip())):
        splits = [_WIDE_GAP.split(text.strip()), re.split("[,;]", text)]
        if is_space_separated:
            words = [quoted or word for quoted, word in _WORD.findall(text)]
            with_units = _WORD_WITH_UNIT.findall(text)
            if '"' not in text and "".join(with_units).replace(" ", "") == "".join(words):
                words = with_units
            splits += [] if _is_prose(words) else [words]
        for cells in splits:
            names = [cell.strip(' \t",') for cell in cells]
            is_setting = text != line and len(names) < 2
            is_sentence = len(names) == 1 and row.is_comment and _is_prose(names[0].split())
            if all(names) and not (is_setting or is_sentence or _contains_label(names)):
                yield names


def _contains_label(names: Cells) -> bool:
    is_label = [name.endswith((":", "=")) for name in names]
    return any(is_label) and not (len(names) > 1 and all(is_label))


def _is_prose(words: Cells) -> bool:
    return not _PROSE_WORDS.isdisjoint(word.lower() for word in words)


def _are_names(names: Cells, block: Block) -> bool:
    """Return whether the cells above the block's value columns are mostly text, and not a rule."""
    types = [classify_cell(n) for i, n in enumerate(names[:64]) if block.value_mask >> i & 1]
    return types.count("text") > 2 * types.count("value") and not is_rule(names)


def is_rule(cells: Cells) -> bool:
    """Return whether the cells are a horizontal line, such as `-----`."""
    return bool(_RULE.fullmatch("".join(cells)))


def are_units(cells: Cells) -> bool:
    filled = [cell for cell in cells if cell]
    unit_count = sum(len(c) < _MAX_UNIT_LENGTH and bool(_UNIT.fullmatch(c)) for c in filled)
    return 2 * unit_count >= max(len(filled), 1)


def are_numeric_names(rows: Sequence[Row], index: int, block: Block) -> bool:
    """Return whether `rows[index]` names the columns by number: wavelengths, years or 0, 1, 2."""
    row, rows_below = rows[index], rows[index + 1 : index + 4]
    values = _get_increasing_values(row)
    if values and block.count_conflicts(row):
        return not row.has_label
    lengths_below = [len(_get_increasing_values(other)) for other in rows_below]
    if not values or all(length >= len(values) for length in lengths_below):
        return False
    are_indices = len(values) > 2 and values == list(range(len(values)))
    is_labelled = not row.value_mask & 1 and len(values) > 2 and values[0] >= 100
    return are_indices or is_labelled or len(values) >= 8


def _get_increasing_values(row: Row) -> list[float]:
    """Return the row's unsigned decimal numbers if they increase strictly, else an empty list."""
    values = [float(cell) for cell in row.cells if re.fullmatch(r"[0-9]+(\.[0-9]+)?", cell)]
    return values if all(low < high for low, high in pairwise(values)) else []


def find_indexed_names(preamble: Sequence[str], width: int) -> list[str] | None:
    """Collect names from lines that give their column's number, such as `# Column 2: mass`."""
    lines = [line.strip() for line in preamble]
    for pattern, offset in _INDEXED_NAMES:
        matches = filter(None, map(pattern.fullmatch, lines))
        names = {int(match[1][:6]) + offset: match[2] for match in matches}
        if names and 0 not in names and offset == 1:
            names[0] = next((m[1] for m in map(_X_AXIS_LABEL.fullmatch, lines) if m), "")
        if sorted(names) == list(range(width)):
            return [names[index] for index in range(width)]
    return None
