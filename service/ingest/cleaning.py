"""Remove what is not data from the rows of text files and sheets: padding, blanks and totals."""

import re
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from service.ingest.options import MAX_FOOTER_ROWS
from service.ingest.rows import classify_cell, format_cells
from service.ingest.source import Batches, Source

_MAX_DETECTED_FOOTER_ROWS = 20
_SENTENCE = re.compile(r": |^\*|( [^ ]+){3}")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average|avg|std ?dev|median):?")


def clean_batches(source: Source, batches: Batches, excluded_names: Sequence[str]) -> Batches:
    """Trim the cells, and drop the excluded columns, blank rows, repeated headers and footer."""
    requested_count = source.options.footer_rows
    tail_length = max(requested_count or 0, _MAX_DETECTED_FOOTER_ROWS) + 1
    previous, header_count = None, 0
    for raw_batch in batches:
        batch = _trim_cells(raw_batch.drop_columns(excluded_names))
        if source.model_inputs is None and all(cells.null_count for cells in batch.columns):
            batch = batch.filter(_match_filled_rows(batch))
        if (is_header := _match_header_rows(source, batch)) is not None:
            batch, header_count = (
                batch.filter(pc.invert(is_header)),
                header_count + is_header.true_count,
            )
        if previous is not None:
            # The footer may begin in the batch before a short last one.
            split = (
                max(len(previous) - tail_length, 0) if len(batch) < tail_length else len(previous)
            )
            yield previous.slice(0, split)
            if split < len(previous):
                batch = pa.concat_batches([previous.slice(split), batch])
        previous = batch
    if header_count:
        source.notices.append(f"Skipped {header_count:,} row(s) that repeat the names.")
    if previous is not None:
        yield _remove_footer(source, _remove_trailing_blanks(previous))


def _remove_footer(source: Source, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the footer from the last batch. `footer_rows` includes a trailer already dropped."""
    trailer_count = min(source.trailer_row_count, MAX_FOOTER_ROWS - _MAX_DETECTED_FOOTER_ROWS)
    if source.options.footer_rows is not None:
        count = max(source.options.footer_rows - trailer_count, 0)
    elif count := _count_footer_rows(batch):
        cells = [column[-count].as_py() for column in batch.columns]
        source.notices.append(f"Skipped {count} row(s) below the data, from {format_cells(cells)}.")
    source.read_as["footer_rows"] = trailer_count + count
    return _remove_trailing_blanks(batch.slice(0, max(len(batch) - count, 0)))


def _trim_cells(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = []
    for cells in map(pc.utf8_trim_whitespace, batch.columns):
        is_empty = pc.equal(cells, "")
        columns.append(pc.if_else(is_empty, None, cells) if is_empty.true_count else cells)
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _match_filled_rows(batch: pa.RecordBatch) -> pa.Array:
    return reduce(pc.or_, (cells.is_valid() for cells in batch.columns))


def _match_header_rows(source: Source, batch: pa.RecordBatch) -> pa.Array | None:
    """Return a mask of the rows that equal the header, as in concatenated files; None if none."""
    names = [name for name in batch.schema.names if name not in source.generated_names]
    if len(names) < 2 or classify_cell(names[0]) != "text":
        return None
    mask = None
    for name in names:
        is_equal = pc.equal(batch[name], name).fill_null(False)
        mask = is_equal if mask is None else pc.and_(mask, is_equal)
        if not mask.true_count:
            return None
    return mask


def _remove_trailing_blanks(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(cells.null_count for cells in batch.columns):
        return batch
    indices = pc.indices_nonzero(_match_filled_rows(batch))
    return batch.slice(0, indices[-1].as_py() + 1 if len(indices) else 0)


def _count_footer_rows(batch: pa.RecordBatch) -> int:
    count, max_count = 0, min(len(batch) - 1, _MAX_DETECTED_FOOTER_ROWS)
    while count < max_count and _is_footer_row(batch, len(batch) - 1 - count):
        count += 1
    return count


def _is_footer_row(batch: pa.RecordBatch, index: int) -> bool:
    filled = [(column, cell) for column in batch.columns if (cell := column[index].as_py())]
    if not filled:
        return False
    (column, label), *other_cells = filled
    if classify_cell(label) != "text" or pc.equal(column, label).true_count > 1:
        return False
    is_value_column = classify_cell(column[0].as_py() or "") == "value"
    if _TOTAL.fullmatch(label):
        return is_value_column or len(batch) > 5 or "total" in label.lower()
    column_count = batch.num_columns
    is_note = (is_value_column and " " in label) or (column_count > 2 and _SENTENCE.search(label))
    return not other_cells and (label.startswith("```") or (bool(is_note) and column_count > 1))
