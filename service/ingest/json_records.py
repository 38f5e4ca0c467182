"""Read JSON and JSON Lines: a sequence of records, or one object that holds the table."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import Any, TextIO, TypeGuard

import pyarrow as pa

from kan_engine.spec.base import InputError
from service.ingest.limits import (
    MAX_JSON_DEPTH,
    MAX_JSON_VALUE_CHARACTERS,
    check_column_count,
    compute_batch_size,
)
from service.ingest.source import MAX_NAME_CHARACTERS, Batches, Source

_BATCH_CELLS = 200_000
_ASSUMED_COLUMN_COUNT = 200
_CHUNK_CHARACTERS = 2**20
_TEXT_TYPES = frozenset({str, type(None)})
_NON_SPACE = re.compile(r"\S")
_NOT_BRACKETS = re.compile(r'(?s)"(?:[^"\\]++|\\.)*+"?|[^][{}"]++')


def read_json(source: Source) -> Batches:
    with source.open_text() as text:
        parser = _StreamParser(text, source.options.decimal or ".")
        values = parser.parse_values()
        head = list(islice(values, 2))
        if len(head) == 1 and not parser.is_list and isinstance(head[0], dict):
            head = _extract_records(source, head[0])
        records, keys = map(_flatten_record, chain(head, values)), dict[str, None]()
        while rows := list(
            islice(records, compute_batch_size(len(keys) or _ASSUMED_COLUMN_COUNT, _BATCH_CELLS))
        ):
            for row in rows:
                if not row.keys() <= keys.keys():
                    keys |= dict.fromkeys(row)
                    check_column_count(len(keys))
            columns = [pa.array([row.get(key) for row in rows], pa.string()) for key in keys]
            yield pa.RecordBatch.from_arrays(columns, source.name_columns(list(keys)))


class _StreamParser:
    """Parses the items of one list, or a sequence of values. Numbers remain text, and so exact."""

    def __init__(self, text: TextIO, decimal: str) -> None:
        self._text, self._buffer, self._index, self._line_offset = text, "", 0, 0
        format_float = str if decimal == "." else lambda number: number.replace(".", decimal)
        self._decode = json.JSONDecoder(
            parse_float=format_float, parse_int=str, parse_constant=str, strict=False
        ).raw_decode
        self.is_list = self._peek_character() == "["

    def parse_values(self) -> Iterator[Any]:
        self._index += self.is_list
        while (character := self._peek_character()) and character != "]":
            yield self._parse_value()
            if self._peek_character() == ",":
                self._index += 1
        self._index += len(character)
        if self.is_list != bool(character) or self._peek_character():
            raise self._build_error("the list's brackets do not match", self._index)

    def _peek_character(self) -> str:
        """Advance to the next non-space character and return it; empty at the end of the file."""
        while (match := _NON_SPACE.search(self._buffer, self._index)) is None:
            self._index = len(self._buffer)
            if not self._fill_buffer():
                return ""
        self._index = match.start()
        return match[0]

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._index)
            except RecursionError:
                raise self._build_depth_error() from None
            except json.JSONDecodeError as error:
                is_truncated = error.pos > len(self._buffer) - 16
                is_truncated |= error.msg.startswith("Unterminated")
                if not (is_truncated and self._fill_buffer()):
                    self._check_depth(min(error.pos, len(self._buffer)))
                    raise self._build_error(error.msg, error.pos) from None
            else:
                if end - self._index > MAX_JSON_DEPTH:
                    self._check_depth(end)
                self._index = end
                return value

    def _check_depth(self, end: int) -> None:
        buffer, start = self._buffer, self._index
        if buffer.count("[", start, end) + buffer.count("{", start, end) < MAX_JSON_DEPTH:
            return
        brackets = _NOT_BRACKETS.sub("", buffer[start:end])
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
        if max(depths, default=0) + self.is_list > MAX_JSON_DEPTH:
            raise self._build_depth_error()

    def _fill_buffer(self) -> bool:
        """Double the unparsed part of the buffer, so that a long value parses in linear time."""
        unparsed_length = len(self._buffer) - self._index
        if unparsed_length > MAX_JSON_VALUE_CHARACTERS:
            raise InputError(
                "table_too_large",
                f"One JSON object may have {MAX_JSON_VALUE_CHARACTERS:,} characters. Send a list "
                "of records or JSON Lines, which have no such limit.",
            )
        if chunk := self._text.read(max(unparsed_length, _CHUNK_CHARACTERS)):
            self._line_offset += self._buffer.count("\n", 0, self._index)
            self._buffer, self._index = self._buffer[self._index :] + chunk, 0
        return bool(chunk)

    def _build_depth_error(self) -> InputError:
        return self._build_error(f"it nests deeper than {MAX_JSON_DEPTH:,} levels", self._index)

    def _build_error(self, cause: str, index: int) -> InputError:
        line = self._line_offset + self._buffer.count("\n", 0, index) + 1
        return InputError("invalid_json", f"The JSON breaks at line {line}: {cause}. Correct it.")


def _extract_records(source: Source, document: dict[str, Any]) -> list[Any]:
    """Return the records of an object: in one of pandas' orientations, or under one key."""
    values = list(document.values())
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and _is_list_of(rows, list):
        if any(len(row) != len(names) for row in rows):
            raise InputError("ragged_rows", 'Each row of "data" must be as long as "columns".')
        names = source.name_columns([_format_cell(name) or "" for name in names])
        return [dict(zip(names, row, strict=True)) for row in rows]
    if table_keys := [key for key, value in document.items() if _is_list_of(value, dict)]:
        if len(table_keys) > 1:
            raise InputError(
                "several_tables", f"The JSON holds tables under {table_keys!r:.200}. Send one."
            )
        [table_key] = table_keys
        if others := [key for key in document if key != table_key]:
            source.notices.append(f"Read the rows under {table_key!r}, and not {others!r:.200}.")
        return document[table_key]
    if _is_list_of(values, list):
        if len(set(map(len, values))) > 1:
            raise InputError("ragged_rows", "The JSON's lists differ in length. Make them equal.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if _is_list_of(values, dict):
        if all(key.isdigit() for key in document):
            return values
        check_column_count(len(document))
        records_by_label: dict[str, dict[str, Any]] = {}
        for name, column in document.items():
            for label, cell in column.items():
                records_by_label.setdefault(label, {})[name] = cell
        return list(records_by_label.values())
    return [document]


def _is_list_of(items: Any, item_type: type) -> TypeGuard[list[Any]]:
    return isinstance(items, list) and bool(items) and all(isinstance(i, item_type) for i in items)


def _flatten_record(record: Any) -> dict[str, str | None]:
    """Return a record's cells, with those of nested objects named `outer.inner`."""
    if not isinstance(record, dict):
        raise InputError(
            "invalid_json",
            f'Each row must be an object, such as {{"x": 1}}, but one is {record!r:.60}.',
        )
    if _TEXT_TYPES.issuperset(map(type, record.values())):
        return record
    cells: dict[str, str | None] = {}
    stack = [("", iter(record.items()))]
    while stack:
        prefix, items = stack[-1]
        for key, value in items:
            if type(value) is str:
                cells[prefix + key] = value
            elif isinstance(value, dict):
                # Every nested key repeats the prefix, so its length must be bounded.
                stack.append((f"{prefix}{key}."[:MAX_NAME_CHARACTERS], iter(value.items())))
                break
            else:
                cells[prefix + key] = _format_cell(value)
        else:
            stack.pop()
    return cells


def _format_cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
