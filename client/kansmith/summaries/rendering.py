"""A summary's structure, and its rendering as HTML and as text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

MAX_ROWS = 30
UNLIMITED_WIDTH = 10_000

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class NumberText(str):
    """A number that is already formatted, and is aligned as a number."""

    __slots__ = ()


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """Strings and numbers."""

    def render_text(self, width: int = UNLIMITED_WIDTH) -> str:
        """Right-align numbers. Ids are never wrapped, so that they can be copied."""
        from rich import box
        from rich.console import Console
        from rich.table import Table as RichTable
        from rich.text import Text

        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            values = [row[index] for row in self.rows if index < len(row)]
            is_number = any(type(value) in (int, float, NumberText) for value in values)
            table.add_column(
                Text(escape_controls(name)),
                justify="right" if is_number else "left",
                overflow="fold",
                no_wrap=is_number or name in ("id", "model"),
            )
        for row in self.rows:
            table.add_row(*(Text(escape_controls(format_value(value))) for value in row))
        console = Console(width=width, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(table)
        return "\n".join(line.rstrip() for line in capture.get().rstrip("\n").split("\n"))


@dataclass(frozen=True)
class Summary:
    """Any string may come from a user, so renderers must escape all of them."""

    title: str
    properties: Sequence[tuple[str, Any]] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def render_text(self, width: int = UNLIMITED_WIDTH) -> str:
        """Render for a terminal of `width` columns, with control characters escaped."""
        label_width = max((len(label) for label, _ in self.properties), default=0)
        properties = (f"  {k:{label_width}}  {format_value(v)}" for k, v in self.properties)
        blocks = [
            "\n".join(map(escape_controls, [self.title, *properties])),
            *(table.render_text(width) for table in self.tables),
            "\n".join(map(escape_controls, self.notes)),
        ]
        return "\n\n".join(filter(None, blocks))

    def render_html(self) -> str:
        properties = "".join(
            f"<tr>{_render_cells('th', [k])}{_render_cells('td', [v])}</tr>"
            for k, v in self.properties
        )
        tables = "".join(
            f"<table><tr>{_render_cells('th', table.header)}</tr>"
            + "".join(f"<tr>{_render_cells('td', row)}</tr>" for row in table.rows)
            + "</table>"
            for table in self.tables
        )
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The classes keep MathJax from reading a column's name as TeX.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(self.title)}</b>'
            f"<table>{properties}</table>{tables}{notes}</div>"
        )


def format_value(value: Any) -> str:
    """Format integers in full, and other numbers to four significant digits."""
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"
    return str(value)


def escape_controls(text: str) -> str:
    """Escape control characters, with which a column name could control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def truncate_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    overflow_rows = [(f"and {len(rows) - MAX_ROWS:,} more",)] if len(rows) > MAX_ROWS else []
    return Table(header, [*rows[:MAX_ROWS], *overflow_rows])


def _render_cells(tag: str, values: Iterable[Any]) -> str:
    return "".join(
        f'<{tag} style="text-align:left">{escape(format_value(v))}</{tag}>' for v in values
    )
