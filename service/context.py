"""The request context: the store, restricted to the workspace of the caller's key."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from fastapi import Depends, Request
from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from kan_store.database import call_after_commit
from kan_store.store import Store
from kan_store.tables import ACTIVE_STATUSES, Alias, Dataset, Key, Model, Run, WorkspaceRecord
from service.problems import Problem

CONTEXT_KEY = "kansmith"
"""The context's key in the ASGI scope."""


class ModelSummary(NamedTuple):
    """What is needed to load a model and to estimate the cost of using it."""

    id: str
    blob: str
    bytes: int
    parameters: int
    input_count: int
    time_span: float
    """The range of an ODE's time column in training, or 1."""

    @classmethod
    def from_row(cls, row: Model) -> Self:
        columns = row.card.columns
        input_count = max(sum(column.role != "target" for column in columns), 1)
        spans = [(c.maximum or 0) - (c.minimum or 0) for c in columns if c.role == "time"]
        return cls(row.id, row.blob, row.bytes, row.card.parameters, input_count, sum(spans) or 1)


@dataclass(slots=True)
class Context:
    store: Store
    key: Key
    model: ModelSummary | None = None
    """The model that the path names, once it has been resolved."""
    is_forwarded: bool = False
    """Whether the request has been admitted, and is being served in a job process."""
    body_path: Path | None = None
    """The file that holds a forwarded request's body, if that is large."""

    @property
    def workspace_id(self) -> str:
        return self.key.workspace_id

    def open_session(self) -> Session:
        return self.store.database.read()

    def begin_transaction(self) -> AbstractContextManager[Session]:
        return self.store.database.write()

    def select[Row: WorkspaceRecord](self, table: type[Row]) -> Select[Row]:
        """Select the workspace's rows of `table`."""
        return select(table).where(table.workspace_id == self.workspace_id)

    def select_linked[Row: WorkspaceRecord](
        self, session: Session, table: type[Row], links: Mapping[type[WorkspaceRecord], str | None]
    ) -> Select[Row]:
        """Select the rows that refer to each id in `links`. An id that is not owned raises 404."""
        ids = {
            f"{linked_table.__name__.lower()}_id": self.get_owned(session, linked_table, id).id
            for linked_table, id in links.items()
            if id
        }
        # An owned link implies the workspace. Naming that too would lead SQLite to a worse index.
        return select(table).filter_by(**ids) if ids else self.select(table)

    def get_owned[Row: WorkspaceRecord](
        self, session: Session, table: type[Row], id: str, *, lock: bool = False
    ) -> Row:
        """Return the workspace's row with this `id`, or raise 404. `lock` selects FOR UPDATE."""
        query = self.select(table).where(table.id == id)
        if table is Model and not id.startswith(f"{Model.prefix}_"):
            alias_query = (
                self.select(Alias).with_only_columns(Alias.model_id).where(Alias.name == id)
            )
            query = self.select(table).where(table.id == alias_query.scalar_subquery())
        row = (
            session.scalar(query.with_for_update() if lock else query) if id.isprintable() else None
        )
        if row is None:
            noun = table.__name__.lower()
            raise Problem(404, f"{noun}_not_found", f"This workspace has no {noun} {id!r:.80}.")
        return row

    def get[Row: WorkspaceRecord](self, table: type[Row], id: str) -> Row:
        """Call `get_owned` in a new session."""
        with self.open_session() as session:
            return self.get_owned(session, table, id)

    def delete(self, session: Session, table: type[Dataset] | type[Model], id: str) -> None:
        """Delete a row and then its file, unless an active run refers to it."""
        row: Dataset | Model = self.get_owned(session, table, id, lock=True)
        reference = Run.dataset_id if table is Dataset else Run.parent_model_id
        active_run_id = session.scalar(
            select(Run.id).where(reference == id, Run.status.in_(ACTIVE_STATUSES)).limit(1)
        )
        if active_run_id:
            noun = table.__name__.lower()
            raise Problem(
                409,
                f"{noun}_in_use",
                f"Run {active_run_id} still needs this {noun}. Wait for it to end, or cancel it.",
            )
        session.delete(row)
        call_after_commit(session, lambda: self.store.blobs.discard(row.blob))


def get_context(request: Request) -> Context:
    """Return the context without the overhead of a FastAPI dependency."""
    return request.scope[CONTEXT_KEY]


async def _resolve_context(request: Request) -> Context:
    return get_context(request)


Ctx = Annotated[Context, Depends(_resolve_context)]
