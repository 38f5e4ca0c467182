"""RE2 patterns with which an ONNX graph matches category labels as `normalize_label` does."""

import re
from collections import defaultdict
from functools import cache

_CASED_CODE_POINT_LIMIT = 0x20000
_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
"""The only character whose lower case has two characters."""


def build_label_pattern(normalized: str) -> str:
    """Return a pattern that matches exactly the texts whose normalised form is `normalized`.

    RE2's case-insensitive mode folds more characters than `str.lower` does, so each character gets
    an explicit class.
    """
    parts = []
    for token in re.finditer(f"{_DOTTED_I.lower()}|.", normalized, re.DOTALL):
        if len(token[0]) == 2:
            parts.append(f"(?:{_escape(_DOTTED_I)}|[iI]{_escape(token[0][1])})")
            continue
        # The lower case of a capital sigma depends on its position in the word.
        before, after = normalized[: token.start()], normalized[token.end() :]
        capitals = [
            c for c in _index_capitals()[token[0]] if (before + c + after).lower() == normalized
        ]
        parts.append(f"[{_escape(token[0] + ''.join(sorted(capitals)))}]")
    return "".join(parts) + (r"\.0" if normalized.endswith(".0") else r"(?:\.0)?")


def _escape(characters: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)


@cache
def _index_capitals() -> defaultdict[str, set[str]]:
    """Map each lower-case character to the other characters that can be lowered to it."""
    capitals = defaultdict(set, {"\N{GREEK SMALL LETTER FINAL SIGMA}": {"Σ"}})
    for character in map(chr, range(_CASED_CODE_POINT_LIMIT)):
        if character.lower() != character:
            capitals[character.lower()].add(character)
    return capitals
