"""Checks on the XML of an `.xlsx` file, for what the workbook library does not report."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from service.ingest.formats import translate_errors
from service.ingest.limits import MAX_IN_MEMORY_BYTES, check_decoded_size
from service.ingest.source import Source

_SHARED_STRINGS = "xl/sharedStrings.xml"
_SHARED_STRING_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")
_SHARED_STRING_CELL = re.compile(rb't="s"[^<]{0,200}<(?:\w+:)?v>([0-9]{1,9})<')
_MIN_CELL_XML_BYTES = 20
_FORMULA_CELL = re.compile(
    rb"<c( [^<>]{0,200})><f(?: [^<>]{0,200})?(?:/>|>[^<]*</f>)(?:<v>([^<]+)</v>)?"
)
_CELL_ADDRESS = re.compile(rb' r="([A-Z]+[0-9]+)"')
_CHUNK_BYTES = 4 * 2**20
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ElementTree.ParseError)


def check_shared_strings(source: Source) -> None:
    """Reject a workbook whose cells repeat shared strings beyond the decoded size limit."""
    if not zipfile.is_zipfile(source.path):
        return
    limit = min(source.max_decoded_bytes, MAX_IN_MEMORY_BYTES)
    with translate_errors("Excel", *_READ_ERRORS), zipfile.ZipFile(source.path) as archive:
        if _SHARED_STRINGS not in archive.namelist():
            return
        lengths = list(map(len, _SHARED_STRING_END.split(archive.read(_SHARED_STRINGS))))
        max_length = max(lengths)
        for member in archive.infolist():
            if member.file_size // _MIN_CELL_XML_BYTES * max_length <= limit:
                continue
            counts = Counter[bytes]()
            for chunk in _read_rows(archive, member.filename):
                counts.update(_SHARED_STRING_CELL.findall(chunk))
            sizes = (lengths[int(i)] * n for i, n in counts.items() if int(i) < len(lengths))
            check_decoded_size(sum(sizes), limit)


def list_formula_notices(source: Source, sheet_name: str) -> list[str]:
    """Report the formulas that have no saved value, as in a workbook written by a program."""
    if not zipfile.is_zipfile(source.path):
        return []
    count, first_address = 0, None
    with translate_errors("Excel", *_READ_ERRORS), zipfile.ZipFile(source.path) as archive:
        member = _find_sheet_member(archive, sheet_name)
        for chunk in _read_rows(archive, member) if member else ():
            for attributes, value in _FORMULA_CELL.findall(chunk) if b"<f" in chunk else ():
                # A formula whose result is the empty string has the type "str".
                if not value and b't="str"' not in attributes:
                    count += 1
                    first_address = first_address or _CELL_ADDRESS.search(attributes)
    if not count:
        return []
    location = f", from cell {first_address[1].decode()}," if first_address else ""
    return [
        f"{count:,} formula(s){location} have no saved value and were read as blank. Open the "
        "workbook in a spreadsheet program and save it again."
    ]


def _find_sheet_member(archive: zipfile.ZipFile, sheet_name: str) -> str | None:
    if "xl/workbook.xml" not in archive.namelist():
        return None
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {item.get("Id"): item.get("Target", "") for item in relationships}
    for sheet in workbook.iterfind(".//{*}sheet"):
        if sheet.get("name") == sheet_name:
            target = next((targets.get(v) for k, v in sheet.items() if k.endswith("}id")), None)
            member = target and (target[1:] if target.startswith("/") else f"xl/{target}")
            return member if member in archive.namelist() else None
    return None


def _read_rows(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    """Yield a sheet's XML in chunks that end with a row."""
    with archive.open(member) as file:
        remainder = b""
        while chunk := file.read(_CHUNK_BYTES):
            complete, end_tag, remainder = (remainder[-_CHUNK_BYTES:] + chunk).rpartition(b"</row>")
            yield complete + end_tag
        yield remainder
