"""The SDK's entry point: a connection to one workspace on one server."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from kansmith.comparisons import Comparison, Comparisons
from kansmith.credentials import resolve_credentials
from kansmith.datasets import Dataset, prepare_dataset, submit_job
from kansmith.documents import Document, ParameterCount, Worker
from kansmith.models import Model, Models
from kansmith.options import JsonObject, ReadAndCompareOptions, ReadAndRunOptions, ReadOptions
from kansmith.resources import Collection
from kansmith.runs import Run
from kansmith.transport import Transport
from kansmith.workspace import Aliases, Keys


class Client:
    """A thread-safe client of a Kansmith server.

    Args:
        url: Default: `KANSMITH_URL`, then the `kansmith serve` that runs on this machine.
        api_key: Default: `KANSMITH_API_KEY`, then the local server's key.
        timeout: The read and write timeout, in seconds.
        retry_seconds: How long to retry a request after a transient failure or a 429.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600,
        retry_seconds: float = 30,
    ) -> None:
        self._transport = Transport(resolve_credentials(url, api_key), timeout, retry_seconds)
        self.url = self._transport.url
        self.datasets = Collection(self._transport, Dataset)
        self.runs = Collection(self._transport, Run)
        self.models = Models(self._transport, Model)
        self.comparisons = Comparisons(self._transport, Comparison)
        self.aliases = Aliases(self._transport)
        self.keys = Keys(self._transport)

    def __repr__(self) -> str:
        return f"<Client {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def upload(
        self, data: Any, name: str | None = None, **read_options: Unpack[ReadOptions]
    ) -> Dataset:
        """Store a file (a path, bytes or a stream), a DataFrame, a dict of columns or an array."""
        return Dataset.upload(self._transport, data, name, read_options)

    def fit(self, data: Any, target: Any = None, **options: Unpack[ReadAndRunOptions]) -> Run:
        """Upload `data`, unless it is a `Dataset`, and queue a run.

        For a table, `target` is a column name, a list of names, or an array of values.
        For trajectories, give `time` and `states` instead. For an operator, add `sample`,
        `coordinates` and `functions`.
        """
        return self._submit_job(Run, data, target, options)

    def solve(self, data: Any = None, **options: Unpack[ReadAndRunOptions]) -> Run:
        """Queue a run that solves a PDE, given by `domain`, `fields`, `equations` and `conditions`.

        `data` holds measurements of the fields, to which the equations' constants are fitted.
        """
        return self._submit_job(Run, data, None, options)

    def compare(
        self, data: Any = None, target: Any = None, **options: Unpack[ReadAndCompareOptions]
    ) -> Comparison:
        """Like `fit` or `solve`, for several networks and seeds on one split.

        With a mapping of labels to `equations`, fit each of those instead, and rank them.
        """
        return self._submit_job(Comparison, data, target, options)

    def count_parameters(
        self, networks: Sequence[JsonObject], inputs: int, outputs: int
    ) -> list[ParameterCount]:
        """Count each network's parameters without training it."""
        body = {"inputs": inputs, "outputs": outputs, "networks": networks}
        path = "/v1/parameter-counts"
        return self._transport.request_json("POST", path, body=body, idempotent=True).data

    def workers(self) -> list[Worker]:
        return list(self._transport.iterate_items("/v1/workers", {}))

    def readiness(self) -> Document:
        """Return `status` and `workers`. Raises `ServerUnavailable` if the server is not ready."""
        return self._transport.request_json("GET", "/readyz")

    def dashboard_link(self) -> str:
        """Create a single-use sign-in URL. It does not contain this client's key."""
        link = self._transport.request_json("POST", "/v1/sign-in-links", idempotent=True)
        return self.url + link.path

    def _submit_job[J: (Run, Comparison)](
        self, job_type: type[J], data: Any, target: Any, options: JsonObject
    ) -> J:
        if data is None:
            return submit_job(self._transport, job_type, None, target, options)
        dataset, target_names, settings = prepare_dataset(self._transport, data, target, options)
        return submit_job(self._transport, job_type, dataset, target_names, settings)
