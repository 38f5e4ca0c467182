"""Notices about columns: conversions that the type does not show, and cells that need attention."""

from collections.abc import Iterator, Sequence

from kan_engine.data.columns.inference import TableScanner
from kan_engine.data.columns.plans import ColumnPlan
from kan_engine.spec.columns import Column


def list_column_notices(plans: Sequence[ColumnPlan], scanner: TableScanner) -> list[str]:
    """For a model's inputs, a conversion that training also made needs no notice."""
    return [
        f"Column {plan.name!r} {description}"
        for plan in plans
        if plan.name not in scanner.trained
        or scanner.trained[plan.name].written_as != plan.written_as
        for description in _describe_conversion(plan, scanner)
    ]


def _describe_conversion(plan: ColumnPlan, scanner: TableScanner) -> Iterator[str]:
    column, written_as = scanner.columns[plan.name], plan.written_as
    if plan.stray:
        yield (
            f"holds the text {plan.stray.value!r} in row {plan.stray.row} among its "
            f"{plan.type}s. No run can use it until that is corrected."
        )
    elif written_as is None:
        markers = column.markers & set(plan.notation.missing or ()) - {"?"}
        if markers and scanner.given.missing is None:
            yield (
                f"has {min(markers)!r} read as missing, as in the number columns. To keep it as "
                "a label, give missing= with no value."
            )
    elif written_as.time_column and not scanner.trained:
        yield (
            f"includes the time of day from {written_as.time_column!r}. To keep them apart, give "
            f"types={written_as.time_column}:number."
        )
    elif written_as.clock and not scanner.trained:
        units = "minutes and seconds" if written_as.clock == "mm:ss" else "hours and minutes"
        yield f"holds times, read as seconds. Two fields, as in 12:30, are {units}."
    else:
        if plan.is_fraction:
            yield "holds percentages, read as fractions: 25% is 0.25."
        elif written_as.symbol:
            yield f"was read without its {written_as.symbol} signs, and not rescaled."
        if written_as.thousands:
            cell = column.ambiguous_cells[written_as.thousands]
            yield f"groups thousands, as in {cell.value!r} in row {cell.row}."


def list_value_notices(column: Column, infinite_count: int) -> Iterator[str]:
    """Report infinite cells, and categories that differ only in case or a final period."""
    if infinite_count:
        yield f"Column {column.name!r} has {infinite_count:,} infinite cell(s), counted as missing."
    spellings: dict[str, str] = {}
    for label in column.categories or ():
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            yield f"Column {column.name!r} has both {other!r} and {label!r}, as two categories."
            return
