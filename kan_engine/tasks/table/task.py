"""The `Task` of regression and classification."""

from collections.abc import Callable

from kan_engine.data.decoding import RegressionDecoding
from kan_engine.models.base import Model
from kan_engine.models.table import TableModel
from kan_engine.networks.edited_network import REMOVED, as_edited
from kan_engine.networks.network import Network
from kan_engine.spec.expression import Expression, Number
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.tables import ClassificationTask, RegressionTask
from kan_engine.tasks.base import FormulaSearchResult, Job, NoFormulaError, Task
from kan_engine.tasks.edited_formula import compose_outputs
from kan_engine.tasks.formula_run import limit_search_time
from kan_engine.tasks.table.editing import edit_table_model
from kan_engine.tasks.table.fit import fit_table
from kan_engine.tasks.table.formula_baseline import fit_baseline, is_undefeated
from kan_engine.tasks.table.formulas import TableFormulaSearch
from kan_engine.tasks.table.typed.model import fit_partly_typed_model, fit_typed_model

FORMULA_BUDGET_FRACTION = 0.5


class TableTaskRunner(Task):
    spec_classes = (RegressionTask, ClassificationTask)
    model_class = TableModel

    def fit_model(self, job: Job) -> Model:
        return fit_table(job)

    def edit_model(self, job: Job) -> Model:
        assert isinstance(job.parent, TableModel)
        model, notices = edit_table_model(job, job.parent)
        return model.with_notices(*notices)

    def search_formula(
        self, job: Job, spec: FormulaSpec, fit_network: Callable[[Job], Model]
    ) -> FormulaSearchResult:
        """Search on the data first. The network is only the baseline for the formula's error."""
        is_typed = spec.covers_targets(job.spec.task)
        needs_network = job.parent is not None or not job.spec.is_formula_only
        with (
            job.progress.limit_fraction(FORMULA_BUDGET_FRACTION if needs_network else 1.0),
            limit_search_time(job.progress, spec) as timeout_notices,
        ):
            formula: Model | None
            if is_typed:
                formula = fit_typed_model(job, spec)
            elif spec.expressions:
                formula = fit_partly_typed_model(job, spec)
            else:
                formula = TableFormulaSearch(job, spec).find_model()
        network = fit_baseline(formula, job, fit_network) if needs_network else None
        is_searched = not spec.expressions
        is_preferred = is_typed or bool(
            is_searched and formula and network and is_undefeated(formula, network)
        )
        return FormulaSearchResult(formula, network, timeout_notices, is_preferred=is_preferred)

    def build_formula_model(self, job: Job, model: Model, network: Network) -> Model:
        assert isinstance(model, TableModel)
        expressions = _compose_targets(model, network)
        return TableFormulaSearch(job, FormulaSpec()).build_simplified_model(expressions)


def _compose_targets(model: TableModel, network: Network) -> list[Expression]:
    if not isinstance(model.decoding, RegressionDecoding):
        raise NoFormulaError("a classifier gives probabilities")
    number_columns = {column.name for column in model.encoding.columns if column.type == "number"}
    used_mask = (as_edited(network.layers[0]).edge_types != REMOVED).any(axis=1)
    inputs = []
    for feature, is_used in zip(model.encoding.features, used_mask, strict=True):
        if is_used and not (feature.expression and feature.column in number_columns):
            raise NoFormulaError(f"it reads {feature.name!r}, which is not a number column")
        inputs.append(feature.expression or Number(0.0))
    outputs = zip(model.decoding.scalings, compose_outputs(network, inputs), strict=True)
    return [scaling.invert_expression(output) for scaling, output in outputs]
