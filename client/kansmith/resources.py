"""The base class of datasets, runs, models and comparisons, and their paginated collections."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self
from urllib.parse import quote

from kansmith.documents import Document
from kansmith.errors import RequestRefused
from kansmith.pictures import Picture, Refetch
from kansmith.summaries import Summary
from kansmith.transport import PAGE_SIZE, Transport


def join_path(route: str, id: str) -> str:
    """Append an id or name to `route` as a single, escaped path segment."""
    if not id.strip("."):
        raise RequestRefused("not_found", f"{id!r} is not an id or a name.", 404)
    return f"{route}/{quote(id, safe='')}"


class Resource(ABC):
    """A server-side object. Its attributes are the fields of `document`, as last fetched."""

    route: ClassVar[str]

    id: str
    name: str | None
    created_at: str

    def __init__(self, transport: Transport, document: Document) -> None:
        self._transport = transport
        self.document = document

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return getattr(vars(self).get("document"), name)

        def __dir__(self):
            return [*super().__dir__(), *self.document]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __str__(self) -> str:
        return self.build_summary().render_text()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resource) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    def fetch(cls, transport: Transport, id: str) -> Self:
        return cls(transport, transport.request_json("GET", join_path(cls.route, id)))

    def refresh(self) -> Self:
        self.document = self._transport.request_json("GET", self._path)
        return self

    def delete(self) -> None:
        self._transport.request_json("DELETE", self._path)

    @abstractmethod
    def build_summary(self) -> Summary:
        """Build the description that Jupyter and the command line display."""

    def _repr_html_(self) -> str:
        return self.build_summary().render_html()

    @property
    def _path(self) -> str:
        return join_path(self.route, self.id)

    def _fetch_file(self, name: str, **params: Any) -> bytes:
        return self._transport.send_request("GET", f"{self._path}/{name}", params=params).content

    def _fetch_plot(self, kind: str, params: Mapping[str, Any]) -> Picture:
        return self._fetch_picture(
            kind, params, lambda overrides: self._fetch_plot(kind, {**params, **overrides})
        )

    def _fetch_picture(self, kind: str, params: Mapping[str, Any], refetch: Refetch) -> Picture:
        response = self._transport.send_request(
            "GET", join_path(f"{self._path}/plots", kind), params=params
        )
        media_type = response.headers["Content-Type"].partition(";")[0]
        return Picture(response.content, media_type, refetch)


class Collection[R: Resource]:
    """The workspace's resources of one type, newest first."""

    def __init__(self, transport: Transport, resource_type: type[R]) -> None:
        self._transport = transport
        self._resource_type = resource_type

    def get(self, id: str) -> R:
        return self._resource_type.fetch(self._transport, id)

    def __iter__(self) -> Iterator[R]:
        return self._iterate({})

    def list(self, limit: int | None = 100, **filters: str | None) -> list[R]:
        """Return the newest `limit` items (None for all) that match `status`, `search` etc."""
        return list(
            islice(self._iterate({"limit": min(limit or PAGE_SIZE, PAGE_SIZE), **filters}), limit)
        )

    def _iterate(self, params: dict[str, Any]) -> Iterator[R]:
        documents = self._transport.iterate_items(self._resource_type.route, params)
        return (self._resource_type(self._transport, document) for document in documents)
