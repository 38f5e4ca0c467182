"""Names in typed equations that would become constants, but look like misspelt columns."""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher

from kan_engine.spec.base import InputError

MIN_NAME_LENGTH = 4
"""Shorter names, such as `k` and `K`, differ by one character on purpose."""
MAX_COMPARISONS = 20_000
_UNIT_SUFFIX = re.compile(r"(?<=\S)\s*[(\[/,].*")


def check_spelling(constants: Iterable[str], columns: Collection[str], error_code: str) -> None:
    """Raise `InputError` if one of `constants` is a typing error away from one of `columns`.

    Leave out the constants that have a guess or bounds, since those are deliberate.
    """
    candidates = [name for name in constants if len(name) >= MIN_NAME_LENGTH]
    for name in candidates[: MAX_COMPARISONS // max(len(columns), 1) + 1]:
        for column in columns:
            if _is_misspelling(name, column):
                raise InputError(
                    error_code,
                    f"{name!r} is no column, so it would be fitted as a constant. Did you mean "
                    f'{column!r}? If it is a constant, give it a value in "guesses".',
                )


def find_similar_columns(constants: Iterable[str], columns: Collection[str]) -> dict[str, str]:
    """Return the column that each constant resembles, such as `S (uM)` for `s`, if there is one.

    The test is wider than that of `check_spelling`, and some deliberate names pass it.
    """
    stems = {_UNIT_SUFFIX.sub("", column).casefold(): column for column in columns}
    similar = {}
    for name in [*constants][: MAX_COMPARISONS // max(len(columns), 1) + 1]:
        matches = (
            column
            for stem, column in stems.items()
            if name.casefold() == stem
            or (len(name) >= MIN_NAME_LENGTH and _is_misspelling(name, stem))
        )
        if column := next(matches, None):
            similar[name] = column
    return similar


def _is_misspelling(name: str, column: str) -> bool:
    name, column = (re.sub(r"[\W_]", "", text).casefold() for text in (name, column))
    if name == column:
        return True
    # `prey0` and `kprey` name constants after a column, and `rate2` is a sibling of `rate1`.
    is_derived = name != f"{column}s" and column in (name[1:], name[:-1])
    is_sibling = re.sub(r"\d", "", name) == re.sub(r"\d", "", column)
    if (
        is_derived
        or is_sibling
        or len(column) < MIN_NAME_LENGTH
        or abs(len(name) - len(column)) > 1
    ):
        return False
    blocks = SequenceMatcher(None, name, column, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) >= max(len(name), len(column)) - 1
