"""Images and reports rendered by the server, which can be saved or displayed in Jupyter."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path

MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "pdf": "application/pdf"}

type Refetch = Callable[[Mapping[str, str]], Picture]
"""Fetches the same plot with some query parameters replaced."""


@dataclass(frozen=True)
class Picture:
    data: bytes = field(repr=False)
    media_type: str
    _refetch: Refetch | None = field(default=None, repr=False, compare=False)

    def __reduce__(self) -> tuple[type[Picture], tuple[bytes, str]]:
        return Picture, (self.data, self.media_type)  # A connection cannot be pickled.

    def save(self, path: str | PathLike[str]) -> None:
        """Write the image. If the suffix names another format, that format is fetched."""
        picture, suffix = self, Path(path).suffix[1:].lower()
        if self._refetch and MEDIA_TYPES.get(suffix, self.media_type) != self.media_type:
            picture = self._refetch({"format": suffix})
        Path(path).write_bytes(picture.data)

    def _repr_html_(self) -> str | None:
        if self.media_type == MEDIA_TYPES["pdf"]:
            return None
        # Inside <img>, an SVG can neither run scripts nor restyle the notebook.
        media_type = "image/png" if self.media_type == "image/png" else "image/svg+xml"
        encoded = base64.b64encode(self.data).decode()
        return f'<img alt="plot" src="data:{media_type};base64,{encoded}">'


@dataclass(frozen=True)
class Report:
    """A model's self-contained HTML page."""

    html: str = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        # The frame keeps the page's style sheet out of the notebook.
        return f'<iframe sandbox width="100%" height="800" srcdoc="{escape(self.html)}"></iframe>'
