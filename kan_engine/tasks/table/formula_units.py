"""Report a table formula's constants with their units."""

from kan_engine.expressions.units import infer_units
from kan_engine.models.table import TableModel
from kan_engine.networks.formula import Formula
from kan_engine.spec.tables import RegressionTask
from kan_engine.spec.units import Unit, format_unit


def attach_units(model: TableModel) -> TableModel:
    """Return a formula model with the units of its columns and constants, if any are known."""
    task, text = model.card.task, model.card.formula
    assert isinstance(task, RegressionTask)
    assert isinstance(model.function, Formula)
    assert text
    units, notices = task.resolve_units([*(task.inputs or ()), *task.targets])
    if not units:
        return model.with_notices(*notices)
    indicators: dict[str, Unit] = {f.name: {} for f in model.encoding.features if f.category}
    expressions = dict(zip(task.targets, model.function.expressions, strict=True))
    inferred = infer_units(expressions, units | indicators, units)
    notices += [
        f"The formula for {name!r} adds or equates quantities of different dimensions. Check it "
        "against the units, unless one of its numbers has a unit."
        for name in inferred.inconsistent
    ]
    constants = {
        name: estimate.model_copy(update={"unit": inferred.constants.get(name)})
        for name, estimate in text.constants.items()
    }
    used = {*task.targets, *model.function.variables}
    column_units = {name: format_unit(unit) for name, unit in units.items() if name in used}
    text = text.model_copy(update={"constants": constants, "units": column_units})
    return model.with_card(formula=text).with_notices(*notices)
