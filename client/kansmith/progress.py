"""A progress bar on one line of standard error, for terminals and notebooks."""

import shutil
import sys
import time
from typing import Self

BAR_WIDTH = 16


def is_interactive() -> bool:
    """Whether standard error is a terminal or a notebook, rather than a log file."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class ProgressBar:
    """Redraws with carriage returns only, and clears its line on exit."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._line_length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line_length:
            self._draw_line("", end="\r")

    def update(self, fraction: float | None, text: str) -> None:
        """Redraw the bar. A `fraction` of None draws an indeterminate bar."""
        seconds = time.monotonic() - self._start_time
        if fraction is None:
            bar = (" " * (int(seconds * 8) % (BAR_WIDTH - 2)) + "===").ljust(BAR_WIDTH)
        else:
            bar = ("=" * round(min(fraction, 1) * BAR_WIDTH)).ljust(BAR_WIDTH)
        line = f"[{bar}] {seconds:.0f} s  {text}"
        self._draw_line(line[: shutil.get_terminal_size((120, 24)).columns - 1])

    def _draw_line(self, line: str, end: str = "") -> None:
        print("\r" + line.ljust(self._line_length), end=end, file=sys.stderr, flush=True)
        self._line_length = len(line)
