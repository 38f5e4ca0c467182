"""The base class of runs and comparisons: asynchronous jobs that can be awaited or canceled."""

import math
import time
from abc import abstractmethod
from http import HTTPStatus
from typing import Self

from kansmith.documents import Status
from kansmith.errors import RequestRefused, ServerUnavailable, WaitTimeout
from kansmith.progress import ProgressBar, is_interactive
from kansmith.resources import Resource

POLL_SECONDS = 30
REDRAW_SECONDS = 0.25
_TIMEOUT_MARGIN_SECONDS = 10


class Job(Resource):
    status: Status

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.status}>"

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    def cancel(self) -> Self:
        """Cancel the job. A job that has already ended is unchanged: check `status`."""
        self.document = self._transport.request_json(
            "POST", f"{self._path}/cancel", idempotent=True
        )
        return self

    def join(self, timeout: float | None = None, *, progress: bool | None = None) -> Self:
        """Wait until the job ends with any status. Raises `WaitTimeout` after `timeout` seconds.

        By default, a progress bar is shown only in a terminal or a notebook.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        show_progress = is_interactive() if progress is None else progress
        with ProgressBar() as bar:
            while not self.ended:
                if show_progress:
                    bar.update(*self._get_progress())
                self._long_poll(REDRAW_SECONDS if show_progress else POLL_SECONDS, deadline)
                if not self.ended and time.monotonic() >= deadline:
                    raise WaitTimeout(
                        "wait_timeout",
                        f"{self.id} is still {self.status} after {timeout:g} seconds. "
                        "Wait again, or cancel it.",
                    )
        return self

    def _long_poll(self, seconds: float, deadline: float) -> None:
        """Refresh `document`. The server responds when the job ends or after `seconds`."""
        seconds = max(0, min(seconds, deadline - time.monotonic()))
        try:
            self.document = self._transport.request_json(
                "GET",
                self._path,
                headers={"Prefer": f"wait={seconds:.3f}"},
                timeout=seconds + _TIMEOUT_MARGIN_SECONDS,
                deadline=deadline,
            )
        except RequestRefused as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            # The job is unaffected by throttling, so keep waiting until the caller's deadline.
            time.sleep(max(0, min(error.retry_after or 1, deadline - time.monotonic())))
        except ServerUnavailable as error:
            detail = f"{error} When last seen, {self.id} was {self.status}."
            raise ServerUnavailable(error.code, detail) from None

    @abstractmethod
    def _get_progress(self) -> tuple[float | None, str]:
        """Return the completed fraction, if known, and a status message."""
