"""Build HTML as a tree, so that the serializer escapes every user's text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

type Cell = str | float | None
"""A number is formatted and aligned right. None is a dash."""

SIGNIFICANT_DIGITS = 4
_TEXT_HEADERS = frozenset({"Role", "Type", "Unit", "Column", "Method"})
"""Their columns are aligned left."""


def create_element(tag: str, /, *children: Element | str | None, **attributes: str) -> Element:
    """Strings become text nodes, and None is skipped. `class_` sets the attribute `class`."""
    element = Element(tag, {name.rstrip("_"): value for name, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def create_section(title: str, *children: Element | None) -> Element | None:
    """Return None if there is no content."""
    if all(child is None for child in children):
        return None
    return create_element("section", create_element("h2", title), *children)


def create_note(text: str) -> Element | None:
    return create_element("p", text, class_="note") if text else None


def create_table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Element | None:
    """The first column labels the rows. A column without a value is left out."""
    rows = list(rows)
    if not rows:
        return None
    kept = [k for k in range(len(headers)) if any(row[k] is not None for row in rows)]
    classes = {k: "label" if k == 0 or headers[k] in _TEXT_HEADERS else "number" for k in kept}
    head = (create_element("th", headers[k], class_=classes[k]) for k in kept)
    body = (
        create_element(
            "tr", *(create_element("td", format_cell(row[k]), class_=classes[k]) for k in kept)
        )
        for row in rows
    )
    table = create_element(
        "table",
        create_element("thead", create_element("tr", *head)),
        create_element("tbody", *body),
    )
    return create_element("div", table, class_="scroll")


def format_cell(value: Cell, digits: int = SIGNIFICANT_DIGITS) -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.{digits}g}".replace("-", "−")
