"""Read lines of text within the length limit."""

from collections.abc import Iterator
from typing import TextIO

from kan_engine.spec.base import InputError
from service.ingest.limits import MAX_LINE_CHARACTERS
from service.ingest.source import normalize_text


def read_lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(
                "line_too_long",
                f"A line has {MAX_LINE_CHARACTERS:,} characters or more. Put each row on a line.",
            )
        yield _remove_padding(line)


def read_whole_lines(text: TextIO, character_count: int) -> str:
    """Read `character_count` characters, and then up to the end of the line."""
    return _remove_padding(text.read(character_count)) + next(read_lines(text), "")


def _remove_padding(text: str) -> str:
    """Remove the NULs and the DOS end-of-file character with which old programs pad files."""
    return normalize_text(text.replace("\0", "").replace("\x1a", ""))
