"""Shared schemas: names, ids, the response base class and keyset pagination."""

from functools import cache
from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import JSON, ColumnElement, Select, Text, TypeDecorator, cast, func, literal, select
from sqlalchemy.orm import Session

from kan_store.tables import Base

MAX_PAGE_SIZE = 1_000
MAX_PAGE_BYTES = 8 * 2**20
PRINTABLE_PATTERN = r"^[^\x00-\x1f\x7f]*$"

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=PRINTABLE_PATTERN)]
Id = Annotated[str, Field(max_length=200, pattern=PRINTABLE_PATTERN)]


class ResponseModel(BaseModel):
    """A document that validates from an ORM row, so a route may return the row itself."""

    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class Page[Item](ResponseModel):
    """Part of a list. For the next part, send the last item's `id` as `after`."""

    data: list[Item]
    has_more: bool


class PageParameters:
    """The `limit` and `after` parameters of a list route."""

    def __init__(self, limit: int, after: str | None) -> None:
        self.limit = limit
        self.after = after

    def fetch_page(self, session: Session, query: Select[Any]) -> Page[Any]:
        """Return one page of `query`, newest first. It ends early after `MAX_PAGE_BYTES`."""
        table = query.column_descriptions[0]["entity"]
        if self.after:
            query = query.where(table.id < self.after)
        query = query.order_by(table.id.desc())
        sizes = query.with_only_columns(table.id, _sum_document_sizes(table)).limit(self.limit + 1)
        ids, page_bytes, has_more = list[str](), 0, False
        with session.execute(sizes) as result:
            for id, size in result:
                if has_more := len(ids) == self.limit or page_bytes > MAX_PAGE_BYTES:
                    break
                ids.append(id)
                page_bytes += size
        rows = session.scalars(select(table).where(table.id.in_(ids)).order_by(table.id.desc()))
        return Page(data=list(rows), has_more=has_more)


@cache
def _sum_document_sizes(table: type[Base]) -> ColumnElement[int]:
    """Return an expression for the total length of a row's JSON columns."""
    total: ColumnElement[int] = literal(0)
    for column in table.__table__.columns:
        sql_type = column.type.impl if isinstance(column.type, TypeDecorator) else column.type
        if isinstance(sql_type, JSON):
            total += func.coalesce(func.length(cast(column, Text)), 0)
    return total


async def _parse_page_parameters(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
    after: Annotated[Id | None, Query(description="The last id of the page before.")] = None,
) -> PageParameters:
    return PageParameters(limit, after)


Pagination = Annotated[PageParameters, Depends(_parse_page_parameters)]
