"""The state shared by the reader of a format and its caller."""

import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa

from kan_engine.data.columns.inference import list_time_columns
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column
from service.ingest.limits import check_column_count
from service.ingest.options import ReadOptions

type Batches = Iterator[pa.RecordBatch]

ALL_COLUMNS = "*"
MAX_NAME_CHARACTERS = 480

_ENCODING_SAMPLE_BYTES = 4 * 2**20
# One ° or µ in a header is too little evidence to choose among all code pages.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


@dataclass
class Source:
    """A file being read. Its fields are complete once its batches have been consumed."""

    path: Path
    options: ReadOptions
    max_decoded_bytes: int
    model_inputs: Sequence[Column] | None = None
    """Set for a prediction. Blank rows are then kept, so that the answers align with the rows."""
    kept_names: Sequence[str] = ()
    """Columns to read besides `model_inputs`, or `ALL_COLUMNS`."""
    read_as: dict[str, Any] = field(default_factory=dict)
    """Fields of `ReadAs`."""
    notices: list[str] = field(default_factory=list)
    generated_names: set[str] = field(default_factory=set)
    """The names given to unnamed columns, which are dropped if empty."""
    trailer_row_count: int = 0
    """The rows below the data that the reader dropped."""

    @cached_property
    def _selected_names(self) -> set[str]:
        inputs = self.model_inputs or ()
        return {*(column.name for column in inputs), *list_time_columns(inputs), *self.kept_names}

    def is_selected(self, name: str) -> bool:
        selected = self._selected_names
        return self.model_inputs is None or name in selected or ALL_COLUMNS in self.kept_names

    @property
    def expects_decimal_comma(self) -> bool:
        formats = (column.written_as for column in self.model_inputs or () if column.written_as)
        return self.options.decimal == "," or any(f.decimal == "," for f in formats)

    def open_text(self) -> io.TextIOWrapper:
        """Open the file as text with universal newlines, positioned after any byte-order mark."""
        encoding = self.read_as["encoding"] = self.options.encoding or self._detect_encoding()
        text = self.path.open(encoding=encoding)
        if text.read(1) != "\ufeff":
            text.seek(0)
        return text

    def _detect_encoding(self) -> str:
        with self.path.open("rb") as file:
            sample = file.read(_ENCODING_SAMPLE_BYTES)
        if len(sample) == _ENCODING_SAMPLE_BYTES:
            sample = sample.rpartition(b"\n")[0]
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=10)
        match = max(matches, key=lambda match: match.multi_byte_usage, default=None)
        if match is None:
            raise build_decoding_error()
        if match.encoding == "cp1252":
            self.notices.append(
                "The text is not UTF-8 and was read as Windows-1252. If names look wrong, "
                "give the file's encoding, such as encoding=cp1251."
            )
        return match.encoding.replace("_", "-")

    def name_columns(self, raw_names: Sequence[str]) -> list[str]:
        """Return unique, non-empty names, short enough for a request to refer to."""
        check_column_count(len(raw_names))
        requested = [name.replace("\0", "")[:MAX_NAME_CHARACTERS] for name in raw_names]
        used_names, names, counts = set(requested), [], dict.fromkeys(requested, 0)
        for number, name in enumerate(requested, 1):
            counts[name] += 1
            if name and counts[name] == 1:
                names.append(name)
                continue
            new_name = f"{name}_{counts[name]}" if name else f"column_{number}"
            while new_name in used_names:
                new_name += "_"
            used_names.add(new_name)
            names.append(new_name)
            notice = f"Column {number} repeats {name!r} and is named {new_name!r}."
            if not name:
                self.generated_names.add(new_name)
            elif notice not in self.notices:
                self.notices.append(notice)
        return names


def build_decoding_error() -> InputError:
    return InputError(
        "undecodable_text",
        "The file is not text in the encoding that was tried, or not text at all. Give its "
        "encoding, such as encoding=cp1252, or send CSV, Excel, JSON, Parquet or Arrow.",
    )


def normalize_text(text: str) -> str:
    """Compose accented letters (NFC), so that names equal what a keyboard produces."""
    return unicodedata.normalize("NFC", text)


def build_text_batch(rows: Iterable[Sequence[str | None]], names: Sequence[str]) -> pa.RecordBatch:
    """Transpose rows of `len(names)` cells into string columns."""
    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    return pa.RecordBatch.from_arrays([pa.array(cells, pa.string()) for cells in columns], names)
