"""Recognise from its name and profile a column that identifies subjects or holds uncertainties."""

import re
from collections.abc import Collection

from kan_engine.spec.columns import Profile

MIN_SUBJECT_COUNT = 5
"""With fewer, holding out one subject would remove too much of the table."""

_SUBJECT = re.compile(
    r"(u?subj(ect)?|patient|participant|volunteer|individual|person|donor|animal|mouse|rat)"
    r" ?(id|no|nr|number|code|name)?"
)
_UNCERTAINTY = re.compile(
    r"s ?d|s ?e ?m?|(st|std|standard) ?(dev|deviation|err|error)|std|sigma|err|error|unc"
    r"|uncertainty"
)
_UNIT = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")


def find_subject_column(profile: Profile, excluded: Collection[str]) -> str | None:
    """Return the first column that is named like a subject and repeats over rows."""
    for column in profile.columns:
        count, present = column.distinct, profile.rows - column.missing
        repeats = count is None or MIN_SUBJECT_COUNT <= count < present
        is_named = _SUBJECT.fullmatch(_normalize_name(column.name))
        if is_named and repeats and not column.stray and column.name not in excluded:
            return column.name
    return None


def find_uncertainty_columns(profile: Profile, targets: Collection[str]) -> dict[str, str]:
    """Return the target of each column such as `y_sd`, or a bare `sd` that follows its target."""
    names = [column.name for column in profile.columns]
    stems = {_normalize_name(target): target for target in targets}
    found = {}
    for previous, column in zip(["", *names], profile.columns, strict=False):
        if column.type != "number" or (column.minimum or 0) < 0:
            continue
        words = _normalize_name(column.name.replace("±", " sd ").replace("+/-", " sd ")).split()
        if previous in targets and _UNCERTAINTY.fullmatch(" ".join(words)):
            found[column.name] = previous
        for count in range(1, min(len(words), 4)):
            for marker, stem in ((words[:count], words[count:]), (words[-count:], words[:-count])):
                target = stems.get(" ".join(stem).removeprefix("of "))
                if target and _UNCERTAINTY.fullmatch(" ".join(marker)):
                    found[column.name] = target
    return found


def _normalize_name(name: str) -> str:
    """Return the lower-case words of `name`, without a bracketed unit."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _UNIT.sub(" ", name))
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
