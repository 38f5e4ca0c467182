"""A table in a stored model's units, to train that model further."""

from kan_engine.data.encoding import Encoding
from kan_engine.models.table import TableModel
from kan_engine.spec.card import ModelColumn
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.likelihood import build_screened_dataset
from kan_engine.tasks.table.problem import TableProblem


def build_problem_from_parent(job: Job) -> TableProblem:
    """Return the job's table in the parent's scalings. The job must pass `check_parent`."""
    parent, dataset = job.parent, build_screened_dataset(job)
    assert isinstance(parent, TableModel)
    columns_by_name = {column.name: column for column in dataset.inputs}
    columns = [
        _merge_columns(column, columns_by_name[column.name]) for column in parent.encoding.columns
    ]
    if unused_names := [
        repr(name) for name in columns_by_name.keys() - {column.name for column in columns}
    ]:
        dataset.notices.append(f"The parent does not read {', '.join(sorted(unused_names))}.")
    return TableProblem(dataset, Encoding(columns, parent.encoding.features), parent.decoding)


def _merge_columns(old: ModelColumn, new: ModelColumn) -> ModelColumn:
    """Return the column with the union of both ranges. The categories stay the parent's."""
    limits = [end for c in (old, new) for end in (c.minimum, c.maximum) if end is not None]
    value_range = {"minimum": min(limits, default=None), "maximum": max(limits, default=None)}
    return old.model_copy(update=value_range | {"missing": max(old.missing, new.missing)})
