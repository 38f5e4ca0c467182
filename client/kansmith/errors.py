"""The SDK's exceptions: one class for each way in which a caller would respond."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kansmith.runs import Run


class KansmithError(Exception):
    """The base of all the SDK's errors. `code` is stable, and `detail` says what to change."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class RequestRefused(KansmithError):
    """The request was rejected with the HTTP `status`, and had no effect.

    For a 429, `retry_after` is the number of seconds that the server asked to wait.
    """

    def __init__(
        self, code: str, detail: str, status: int = 422, retry_after: float | None = None
    ) -> None:
        super().__init__(code, detail)
        self.status = status
        self.retry_after = retry_after


class ServerUnavailable(KansmithError):
    """No server was found, it could not be reached, or all retries failed."""


class RunFailed(KansmithError):
    """A run was accepted, and ended without a model."""

    def __init__(self, code: str, detail: str, run: Run | None = None) -> None:
        super().__init__(code, detail)
        self.run = run


class RunCanceled(RunFailed):
    """A run was canceled before it ended."""


class WaitTimeout(KansmithError):
    """The timeout expired. The job continues: wait again, or cancel it."""


class KansmithWarning(UserWarning):
    """A warning from the server, such as an input outside the training range."""
