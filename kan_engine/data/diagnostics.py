"""A warning about a prediction."""

from typing import NamedTuple


class Diagnostic(NamedTuple):
    """A warning. `code` and `column` identify it across batches, whatever its message says."""

    code: str
    column: str | None
    message: str
