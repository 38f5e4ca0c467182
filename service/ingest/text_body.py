"""Read the lines below a text file's header: with Arrow if they are regular, else row by row."""

import csv
from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kan_engine.spec.base import InputError
from service.ingest.interruptions import InterruptionFilter, NumberedRow
from service.ingest.layout import Layout, TablePosition
from service.ingest.limits import compute_batch_size
from service.ingest.lines import read_lines, read_whole_lines
from service.ingest.rows import Cells, Row, classify_cell, get_filled_width
from service.ingest.separators import ALIGNED, SPACES, split_lines
from service.ingest.source import Batches, Source, build_text_batch

_BATCH_CELLS = 2**20
_CHUNK_CHARACTERS = 4 * 2**20
_MIN_CHUNK_CHARACTERS_PER_COLUMN = 8192


class BodyReader:
    """Reads the rest of `text` in chunks of whole lines.

    Args:
        sample: The rows in which `position` was found.
        line_offset: The number of lines before the first row of data.
    """

    def __init__(
        self,
        source: Source,
        text: TextIO,
        layout: Layout,
        sample: Sequence[Row],
        position: TablePosition,
        line_offset: int,
    ) -> None:
        self._source, self._text, self._line_offset = source, text, line_offset
        self._names, self._min_cell_count = layout.names, layout.min_cell_count
        self._separator: str = source.read_as["separator"]
        self._pads_rows = source.options.short_rows == "pad"
        self._keeps_blank_lines = len(self._names) == 1 and source.model_inputs is not None
        self._comment_count = 0
        self._filter = InterruptionFilter(sample, position, SPACES in self._separator)
        self._cell_count = position.block.cell_count if position.block else len(self._names)
        """In a regular row. Trailing separators add to the names; optional columns subtract."""
        source.read_as["short_rows"] = "pad" if self._pads_rows else "refuse"

    def read_batches(self, prefix: str) -> Batches:
        """Yield string batches. `prefix` holds the lines that were already read for the sample."""
        size = max(_CHUNK_CHARACTERS, _MIN_CHUNK_CHARACTERS_PER_COLUMN * len(self._names))
        while chunk := prefix + read_whole_lines(self._text, size):
            prefix, chunk = "", chunk if chunk.endswith("\n") else f"{chunk}\n"
            batch = None if self._filter.is_interrupted else self._parse_regular(chunk)
            yield from self._parse_irregular(chunk) if batch is None else [batch]
        if rows := self._filter.finish():
            yield build_text_batch(map(self._fit_width, rows), self._names)
        self._source.notices += self._filter.list_notices()
        self._source.trailer_row_count = self._filter.trailer_row_count
        if self._comment_count:
            self._source.notices.append(
                f"Skipped {self._comment_count:,} comment line(s) among the rows."
            )

    def _parse_regular(self, chunk: str) -> pa.RecordBatch | None:
        """Parse `chunk` with Arrow; None unless every row is one line of the expected width."""
        separator, is_quoted = self._separator, '"' in chunk
        if is_quoted and (SPACES in separator or _has_irregular_quotes(chunk, separator)):
            return None
        if separator == SPACES and "(" not in chunk and chunk.isascii():
            separator = "\t"
            chunk = "\n".join(map(separator.join, map(str.split, chunk.split("\n"))))
        has_comments = "#" in chunk and (self._separator == SPACES or "\n# " in f"\n{chunk}")
        if separator in (SPACES, ALIGNED) or has_comments:
            return None
        if self._cell_count < self._min_cell_count and not self._pads_rows:
            return None
        content, keys = chunk.encode(), [str(index) for index in range(self._cell_count)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    column_names=keys, use_threads=False, block_size=len(content) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=separator),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns, width = [column.combine_chunks() for column in table.columns], len(self._names)
        surplus = (pc.not_equal(pc.utf8_trim_whitespace(cells), "") for cells in columns[width:])
        line_count = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        if any(mask.true_count for mask in surplus) or len(table) != line_count:
            return None
        self._line_offset += len(table)
        columns += [pa.nulls(len(table), pa.string())] * (width - len(columns))
        return pa.RecordBatch.from_arrays(columns[:width], self._names)

    def _parse_irregular(self, chunk: str) -> Batches:
        rows = map(self._fit_width, self._filter.filter_rows(self._split_rows(chunk)))
        # Padding can make the rows far larger than their text.
        batch_size = compute_batch_size(len(self._names), _BATCH_CELLS)
        for batch_rows in batched(rows, batch_size, strict=False):
            yield build_text_batch(batch_rows, self._names)

    def _split_rows(self, chunk: str) -> Iterator[NumberedRow]:
        """Yield all rows but comments. A quoted cell that is open at the end reads more lines."""
        lines = [f"{line}\n" for line in chunk.split("\n")[:-1]]
        all_lines = chain(lines, read_lines(self._text), self._raise_at_end_of_file())
        reader, chunk_offset = split_lines(all_lines, self._separator), self._line_offset
        try:
            for cells in reader:
                if cells and cells[0].startswith("#") and self._is_comment(cells):
                    self._comment_count += 1
                elif len(cells) > 1 or (cells and cells[0].strip()):
                    yield self._line_offset + 1, cells
                elif self._keeps_blank_lines:
                    yield self._line_offset + 1, [""]
                else:
                    self._filter.last_blank_line = self._line_offset + 1
                self._line_offset = chunk_offset + reader.line_num
                if reader.line_num >= len(lines):
                    return
        except csv.Error:
            raise self._build_quote_error() from None

    def _is_comment(self, cells: Cells) -> bool:
        """A label may start with # too, so a row of the expected width needs a space after it."""
        has_space = cells[0].startswith("# ") or (cells[0] == "#" and self._separator == SPACES)
        return classify_cell(cells[0]) == "text" and (has_space or len(cells) != len(self._names))

    def _raise_at_end_of_file(self) -> Iterator[str]:
        """Reached only if the file ends inside a quoted cell."""
        raise self._build_quote_error()
        yield

    def _build_quote_error(self) -> InputError:
        return InputError(
            "unclosed_quote",
            f"Line {self._line_offset + 1} opens a quote that never closes. Close it.",
        )

    def _fit_width(self, row: NumberedRow) -> Cells:
        """Pad or trim a row to the number of names, or raise `InputError`."""
        (line_number, cells), width = row, len(self._names)
        if len(cells) == width:
            return cells
        filled_width = get_filled_width(cells)
        if (filled_width == 1 or self._separator == SPACES) and all(
            classify_cell(cell.strip()) == "text" for cell in cells[:filled_width]
        ):  # A remark, which is reported as a stray cell unless it is a footer.
            return [" ".join(cells[:filled_width]), *[""] * (width - 1)]
        is_short = filled_width and len(cells) < self._min_cell_count and not self._pads_rows
        if filled_width > width or is_short:
            advice = " If only its last cells are blank, give short_rows=pad." if is_short else ""
            raise InputError(
                "ragged_rows",
                f"Line {line_number} has {len(cells)} cell(s) where the table has {width}: "
                f"{self._separator.join(cells)!r:.100}. Correct it, quoting any cell that holds "
                f"the separator.{advice}",
            )
        return [*cells, *[""] * width][:width]


def _has_irregular_quotes(chunk: str, separator: str) -> bool:
    """Return whether a quote is open on the last line, or follows a space: Arrow fails on both."""
    is_open = chunk[chunk.rfind("\n", 0, -1) + 1 :].count('"') % 2
    return bool(is_open) or f'{separator} "' in chunk or '\n "' in chunk
