"""Detect a file's format from its first bytes, and decompress it."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast, get_args

from kan_engine.spec.base import InputError
from service.ingest.limits import MAX_IN_MEMORY_BYTES, check_decoded_size
from service.ingest.options import Compression, Format

_SIGNATURES: dict[Format | Compression, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9]1AY"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "excel": re.compile(rb"\xd0\xcf\x11\xe0"),
    "parquet": re.compile(rb"PAR1[\0-\x08\x15-\x1f]"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff"),
    "matlab": re.compile(rb"MATLAB \d\.\d MAT"),
    "numpy": re.compile(rb"\x93NUMPY"),
    "hdf5": re.compile(rb"(?s)(.{512})?\x89HDF\r\n"),
    # Also in UTF-16, which adds NULs; and below a code fence or comment, to be rejected as JSON.
    "json": re.compile(
        rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?((```|//).*\n)*[\s\0]*(\{[\s\0]*["}]|\[[\s\0]*[][{])'
    ),
}
_UNSUPPORTED_SIGNATURES = {
    "a PDF": rb"%PDF-",
    "a picture": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
    "HTML or XML": rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)",
    "a text document": rb"\{\\rtf",
    "a Python pickle, which is never loaded": rb"\x80[\x02-\x05]",
    "a tar archive": rb"(?s).{257}ustar",
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_DOCUMENT_MEMBERS = {"word/document.xml", "ppt/presentation.xml"}
_DOCUMENT_SIGNATURE = re.compile(
    rb"mimetypeapplication/vnd\.oasis\.opendocument\.(text|presentation)"
    # The FIB that starts the main stream of a .doc file, in its first sector.
    rb"|(?s:^\xd0\xcf\x11\xe0.{508}\xec\xa5)"
)
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_CHUNK_BYTES = 2**20


def detect_format(path: Path) -> Format | Compression:
    """Return the format by its signature. A workbook or an `.npz` file is reported as `zip`."""
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith((b"PK", b"\xd0\xcf")) and _DOCUMENT_SIGNATURE.search(head):
        raise _build_unsupported_error("a document")
    for name, signature in _SIGNATURES.items():
        if signature.match(head):
            return name
    for description, pattern in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, head):
            raise _build_unsupported_error(description)
    return "csv"


def decompress_file(path: Path, max_bytes: int) -> tuple[Path, Format, Compression | None]:
    """Return the path of the content, its format and the compression, if any.

    A compressed file's content is written beside it.
    """
    outer_format = _detect_container(path, max_bytes)
    if outer_format not in get_args(Compression):
        return path, cast(Format, outer_format), None
    content_path, size = path.with_name(f"{path.name}.decompressed"), 0
    with content_path.open("wb") as target:
        for chunk in _read_decompressed(path, outer_format):
            size += len(chunk)
            check_decoded_size(size, max_bytes)
            target.write(chunk)
    inner_format = _detect_container(content_path, max_bytes)
    if inner_format in get_args(Compression):
        raise InputError("unsupported_format", "The file is compressed twice. Unpack it once.")
    return content_path, cast(Format, inner_format), cast(Compression, outer_format)


def _detect_container(path: Path, max_bytes: int) -> Format | Compression:
    """Like `detect_format`, but distinguishes the formats that are zip archives."""
    if (name := detect_format(path)) != "zip":
        return name
    with translate_errors(name, *_ARCHIVE_ERRORS), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        members = archive.namelist()
    if not _DOCUMENT_MEMBERS.isdisjoint(members):
        raise _build_unsupported_error("a document")
    if not _WORKBOOK_MEMBERS.isdisjoint(members):
        name = "excel"
    elif members and all(member.endswith(".npy") for member in members):
        name = "numpy"
    check_decoded_size(size, max_bytes if name == "zip" else min(max_bytes, MAX_IN_MEMORY_BYTES))
    return name


def _read_decompressed(path: Path, compression: str) -> Iterator[bytes]:
    with translate_errors(compression, *_ARCHIVE_ERRORS), _OPENERS[compression](path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [
            member.filename
            for member in archive.infolist()
            if not member.is_dir() and not Path(member.filename).name.startswith(".")
        ]
        if len(names) != 1:
            raise InputError(
                "unsupported_format",
                f"The zip archive holds {len(names):,} files. Send one table at a time.",
            )
        return archive.open(names[0])


@contextmanager
def translate_errors(format_name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Raise `damaged_file` in place of a library's `error_types`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except error_types as error:
        raise InputError(
            "damaged_file",
            f"This {format_name} file cannot be read: {error!s:.200}. If it is damaged, cut short "
            "or encrypted, save it again.",
        ) from error


def _build_unsupported_error(description: str) -> InputError:
    return InputError(
        "unsupported_format",
        f"This is {description}, and no table. Save the table as CSV, Excel, JSON, Parquet, "
        "Arrow, MATLAB, NumPy or HDF5.",
    )


_OPENERS: dict[str, Callable[[Path], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip_member,
}
