"""The `search` parameter of the list routes."""

import json
from typing import Annotated, Any

from fastapi import Query
from sqlalchemy import JSON, ColumnElement, Select, String, cast, or_, select, type_coerce
from sqlalchemy.orm import InstrumentedAttribute

from kan_store.tables import Comparison, Dataset, Model, Run
from service.schemas import Id

Search = Annotated[
    Id | None,
    Query(description="An id, or part of a name, a dataset's name, a target or a state."),
]

_TASK_DOCUMENTS: dict[type, InstrumentedAttribute[Any]] = {
    Run: Run.spec,
    Model: Model.card,
    Comparison: Comparison.spec,
}
_SEARCHED_TASK_FIELDS = ("target", "targets", "states")


def filter_by_search(query: Select[Any], text: str | None) -> Select[Any]:
    """Keep the rows that match `text`, ignoring case. `query` selects one of the four tables."""
    if not text:
        return query
    table = query.column_descriptions[0]["entity"]
    conditions = [table.id == text, _match_substring(table.name, text)]
    if table is not Dataset:
        datasets = select(Dataset.id).where(
            Dataset.id == table.dataset_id, _match_substring(Dataset.name, text)
        )
        conditions.append(datasets.exists())
        task = type_coerce(_TASK_DOCUMENTS[table], JSON)["task"]
        for name in _SEARCHED_TASK_FIELDS:
            conditions += _match_json_text(cast(task[name], String), text)
    return query.where(or_(*conditions))


def _list_spellings(text: str) -> set[str]:
    """SQLite, and PostgreSQL in the C locale, ignore the case of ASCII letters only."""
    return {text} if text.isascii() else {text, text.lower(), text.upper(), text.title()}


def _match_substring(column: Any, text: str) -> ColumnElement[bool]:
    return or_(*(column.icontains(each, autoescape=True) for each in _list_spellings(text)))


def _match_json_text(column: Any, text: str) -> list[ColumnElement[bool]]:
    """The column holds JSON source, in which non-ASCII characters may be escaped."""
    escaped = {json.dumps(each)[1:-1] for each in _list_spellings(text)}
    is_present = column != "null"
    return [is_present & _match_substring(column, each) for each in {text, *escaped}]
