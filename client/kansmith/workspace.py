"""A workspace's aliases and keys."""

from typing import Literal

from kansmith.documents import Alias, Key, NewKey
from kansmith.models import Model
from kansmith.resources import join_path
from kansmith.transport import Transport


class Aliases:
    """Names that point at models, so that callers need not change after retraining."""

    route = "/v1/aliases"

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def set(self, name: str, model: Model | str) -> Alias:
        body = {"model_id": model if isinstance(model, str) else model.id}
        return self._transport.request_json("PUT", join_path(self.route, name), body=body)

    def get(self, name: str) -> Alias:
        return self._transport.request_json("GET", join_path(self.route, name))

    def delete(self, name: str) -> None:
        self._transport.request_json("DELETE", join_path(self.route, name))

    def list(self) -> list[Alias]:
        return list(self._transport.iterate_items(self.route, {}))


class Keys:
    route = "/v1/keys"

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(self, name: str | None = None, access: Literal["read", "write"] = "write") -> NewKey:
        """Create a key, whose secret is returned only once. A `read` key can also predict."""
        return self._transport.request_json(
            "POST", self.route, body={"name": name, "access": access}
        )

    def revoke(self, id: str) -> None:
        self._transport.request_json("DELETE", join_path(self.route, id), idempotent=True)

    def list(self) -> list[Key]:
        return list(self._transport.iterate_items(self.route, {}))
