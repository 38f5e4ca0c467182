"""Read delimited text: CSV and its variants, and columns aligned with spaces."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import mean
from typing import TextIO

from kan_engine.spec.base import InputError
from service.ingest.cleaning import clean_batches
from service.ingest.layout import (
    PLAIN_SAMPLE_ROW_COUNT,
    SAMPLE_ROW_COUNT,
    TablePosition,
    build_layout,
    locate_table,
)
from service.ingest.limits import check_column_count
from service.ingest.lines import read_lines
from service.ingest.rows import Row, classify_row, mark_comments
from service.ingest.separators import SPACES, detect_separator, split_lines
from service.ingest.source import Batches, Source, build_decoding_error
from service.ingest.text_body import BodyReader

_MAX_PREAMBLE_LINES = 5000
_MAX_SAMPLE_CHARACTERS = 4 * 2**20
_MIN_SAMPLE_LINES = 4
_MAX_WORDS_PER_LABEL = 4
_MAX_WORDS_PER_BRIEF_ROW = 6
_CONTROL_CHARACTERS = re.compile("[\x01-\x08\x0e-\x19]")
_CODE = re.compile(r"[{};]$| = |\w\(.*\)|^(#!|import |def |function )")


@dataclass
class _Sample:
    """The first rows of a file, after those that `skip_rows` skips."""

    separator: str
    rows: list[Row]
    line_offsets: list[int]
    """The number of lines before each row, and before the end."""
    position: TablePosition

    @property
    def may_be_preamble(self) -> bool:
        """Whether the rows have neither a long block of data nor a uniform width."""
        block = self.position.block
        has_data = block and len(block.rows) >= 10 and not self.position.is_settings
        is_uniform = len({len(row.cells) for row in self.rows}) == 1
        return not has_data and not (is_uniform and self.rows[0].filled_count > 1)


def read_delimited(source: Source) -> Batches:
    with source.open_text() as text:
        lines, sample = _sample_file(source, text)
        if source.model_inputs is None and source.options.separator is None:
            _check_is_table(sample)
        _check_header_width(source, sample)
        source.read_as["separator"] = sample.separator
        line_offset = sample.line_offsets[min(sample.position.data_start, len(sample.rows))]
        layout = build_layout(source, sample.rows, sample.position, lines[:line_offset])
        body = BodyReader(source, text, layout, sample.rows, sample.position, line_offset)
        batches = body.read_batches("".join(lines[line_offset:]))
        yield from clean_batches(source, batches, layout.excluded_names)


def _sample_file(source: Source, text: TextIO) -> tuple[list[str], _Sample]:
    """Return the first lines, and the analysis of as many of them as the layout requires."""
    skipped_count = source.options.skip_rows or 0
    lines = _read_sample(text, skipped_count + SAMPLE_ROW_COUNT, skipped_count)
    head = "".join(lines[:50])[:4096]
    if len(_CONTROL_CHARACTERS.findall(head)) > len(head) / 50:
        raise build_decoding_error()
    with suppress(InputError):  # These lines may all be blank.
        sample = _analyze_sample(source, lines[: skipped_count + PLAIN_SAMPLE_ROW_COUNT])
        if sample.position.is_plain_table(sample.rows):
            return lines, sample
    sample = _analyze_sample(source, lines)
    if len(lines) == skipped_count + SAMPLE_ROW_COUNT and sample.may_be_preamble:
        lines += _read_sample(text, _MAX_PREAMBLE_LINES, 0)
        sample = _analyze_sample(source, lines)
    return lines, sample


def _read_sample(text: TextIO, max_line_count: int, skipped_count: int) -> list[str]:
    lines, size = [], 0
    for line in islice(read_lines(text), max_line_count):
        lines.append(line)
        size += len(line)
        if size > _MAX_SAMPLE_CHARACTERS and len(lines) >= skipped_count + _MIN_SAMPLE_LINES:
            break
    return lines


def _analyze_sample(source: Source, lines: list[str]) -> _Sample:
    separator = source.options.separator or detect_separator(lines)
    # One name above "6,10" is one column, if the comma is known to be the decimal mark.
    is_one_column = bool(lines) and "," not in lines[0] and source.expects_decimal_comma
    if separator == "," and is_one_column and not source.options.separator:
        separator = ";" if all(line.count(",") <= 1 for line in lines) else separator
    reader = split_lines(lines, separator)
    last_skipped = deque(islice(reader, source.options.skip_rows or 0), maxlen=1)
    rows, line_offsets = [], [reader.line_num]
    for cells in reader:
        check_column_count(len(cells))
        rows.append(classify_row(cells, lines[line_offsets[-1]]))
        line_offsets.append(reader.line_num)
    mark_comments([*map(classify_row, last_skipped), *rows], SPACES in separator)
    return _Sample(separator, rows, line_offsets, locate_table(source, rows, SPACES in separator))


def _check_is_table(sample: _Sample) -> None:
    """Reject prose and source code, which would otherwise be read as columns of text."""
    rows = [row for row in sample.rows if not row.is_blank and not row.is_comment]
    block, names = sample.position.block, sample.position.header.names
    if not rows or (block and _is_plausible_data(block.rows, rows, bool(names))):
        return
    rows = rows[len(rows) // 10 :] if len(rows) > 20 else rows
    width, row_count = Counter(len(row.cells) for row in rows).most_common(1)[0]
    is_code = 4 * sum(bool(_CODE.search((row.line or "").strip())) for row in rows) > len(rows)
    word_counts = [[len(cell.split()) for cell in row.cells] for row in rows]
    # A few ragged rows of short cells are a broken table, which gets a more specific error.
    is_brief = len(rows) <= 4 and mean(map(sum, word_counts)) <= _MAX_WORDS_PER_BRIEF_ROW
    is_rectangular = is_brief or row_count >= 0.8 * len(rows)
    is_prose = mean(word_counts[0]) > _MAX_WORDS_PER_LABEL if width > 1 else False
    is_prose |= mean(map(mean, word_counts)) > _MAX_WORDS_PER_LABEL and (width == 1 or not names)
    is_prose &= width <= 2
    if not is_rectangular or is_prose or (is_code and (width == 1 or not names)):
        raise InputError(
            "no_table",
            "The file looks like prose or a program, and holds no table. If it is one, give its "
            "separator, and skip_rows for any lines above it.",
        )


def _is_plausible_data(block_rows: Sequence[Row], rows: Sequence[Row], has_header: bool) -> bool:
    """Return whether a block is more than a few lines that happen to contain numbers."""
    last_row = block_rows[-1]
    if {"=", "<-"} & set(last_row.cells):
        return False
    is_numeric = last_row.value_mask.bit_count() > last_row.text_mask.bit_count()
    is_dominant = 2 * len(block_rows) >= len(rows) - 1 and (is_numeric or has_header)
    is_long = len(block_rows) >= (2 if has_header else 5)
    return is_dominant or (is_numeric and is_long) or (has_header and len(block_rows) >= 10)


def _check_header_width(source: Source, sample: _Sample) -> None:
    """Reject names that do not match the data's width, where either could be the error."""
    block, (index, names) = sample.position.block, sample.position.header
    if block is None:
        return
    is_space_separated = SPACES in sample.separator
    if names is None:
        index -= 1
        if source.options.header is False or is_space_separated:
            return
        if index < 0 or not _could_be_short_header(sample.rows, index, block.rows):
            return
        names = sample.rows[index].cells
    is_too_long = is_space_separated and len(names) > max(
        len(row.cells) for row in sample.rows[index + 1 :] or block.rows
    )
    if len(names) < block.width or is_too_long:
        raise InputError(
            "ragged_rows",
            f"Line {sample.line_offsets[index] + 1} has {len(names)} name(s), but the rows below "
            f"have {block.width} cells. Name every column. If that line is a title, give "
            "skip_rows and header=false; if commas are decimal marks, give the separator.",
        )


def _could_be_short_header(rows: Sequence[Row], index: int, data_rows: Sequence[Row]) -> bool:
    row = rows[index]
    if row.is_comment or row.has_label or row.value_mask or not row.text_mask:
        return False
    if row.filled_count == 1:  # One name above pairs of integers may mean decimal commas.
        is_pairs = all(len(data.cells) == 2 and data.cells[1].isdigit() for data in data_rows)
        return is_pairs and "," in (data_rows[0].line or "")
    return index == 0 or rows[index - 1].filled_count != row.filled_count
