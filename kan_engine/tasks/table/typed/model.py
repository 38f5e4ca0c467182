"""The model of a table whose formulas are typed, for all targets or for some."""

import numpy as np

from kan_engine.data.splits import Split
from kan_engine.models.table import TableModel
from kan_engine.networks.formula import Formula
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import collect_variables
from kan_engine.spec.formula import FormulaSpec
from kan_engine.symbolic.formatting import describe_formulas
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.constants_report import attach_constants_report, collect_standard_errors
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.tasks.table.formula_samples import build_identity_encoding
from kan_engine.tasks.table.formula_units import attach_units
from kan_engine.tasks.table.formulas import TableFormulaSearch
from kan_engine.tasks.table.posterior import fit_posterior
from kan_engine.tasks.table.preprocessing import fit_decoding, fit_identity_scaling
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.report import build_table_model
from kan_engine.tasks.table.typed.fit import (
    TypedFit,
    fit_typed_expressions,
    get_fixed_constants,
    select_complete_rows,
)


def fit_typed_model(job: Job, spec: FormulaSpec) -> TableModel:
    """Return the model of a request that has an expression for every target."""
    dataset = TableDataset(job)
    fit = fit_typed_expressions(dataset, spec)
    expressions = {name: fit.expressions[name] for name in dataset.task.target_names}
    # As for a network, the scores leave the outliers out.
    for index, name in enumerate(expressions):
        dataset.remove_target_cells(index, fit.outlier_rows[name])
    input_names = [column.name for column in dataset.inputs if column.is_numeric]
    dataset = _restrict_dataset(dataset, collect_variables(expressions.values()), input_names)
    encoding = build_identity_encoding(dataset, [column.name for column in dataset.inputs])
    function = Formula(list(expressions.values()), [feature.name for feature in encoding.features])
    model = build_table_model(
        TableProblem(dataset, encoding, fit_decoding(dataset, fit_identity_scaling)), function
    )
    _check_held_out_scores(model)
    if not model.error_bands and len(fit.error_bands) == len(expressions):
        model.error_bands = tuple(fit.error_bands[name] for name in expressions)
    stds = np.column_stack([fit.stds[name] for name in expressions])
    is_fixed = np.isin(function.constant_names, [*get_fixed_constants(spec)])
    model.posterior = fit_posterior(dataset, model, stds, is_fixed)
    text = describe_formulas(
        expressions,
        input_names,
        collect_standard_errors(fit.groups),
        {},
        lambda rounded: np.array([fit.error_functions[n]({n: e}) for n, e in rounded.items()]),
    )
    unit_notices = [
        f"In the formula, {column.name!r} is in seconds since 1970 (UTC)."
        for column in encoding.columns
        if column.type == "datetime"
    ]
    stop_reason = job.progress.stop_reason or ("converged" if fit.is_converged else "max_steps")
    metrics = model.card.metrics.model_copy(update={"optimizer": "lm", "stop_reason": stop_reason})
    model = model.with_card(formula=text, metrics=metrics)
    model = attach_constants_report(model, fit.groups, job.spec.confidence)
    return attach_units(_add_diagnostics(model, fit).with_notices(*unit_notices))


def fit_partly_typed_model(job: Job, spec: FormulaSpec) -> TableModel | None:
    """Fit the typed expressions, and search for those of the other targets."""
    fit = fit_typed_expressions(TableDataset(job), spec)
    model = TableFormulaSearch(job, spec).find_model(fit.expressions, fit.groups)
    return model and _add_diagnostics(model, fit)


def _add_diagnostics(model: TableModel, fit: TypedFit) -> TableModel:
    likelihoods = model.card.likelihoods | fit.likelihoods
    return model.with_card(likelihoods=likelihoods).with_notices(*fit.notices)


def _restrict_dataset(
    dataset: TableDataset, variables: tuple[str, ...], input_names: list[str]
) -> TableDataset:
    """Keep the inputs that the formula reads, and the rows in which it can be evaluated."""
    restricted = dataset.select_inputs(variables or input_names[:1])
    restricted.split = Split(*(select_complete_rows(dataset, variables, r) for r in dataset.split))
    # The dataset's own notice says that a median stands in, which is true only of predictions.
    prefixes = tuple(f"Column {column.name!r} is blank" for column in dataset.inputs)
    restricted.notices = [notice for notice in dataset.notices if not notice.startswith(prefixes)]
    if dropped_count := sum(map(len, dataset.split)) - sum(map(len, restricted.split)):
        restricted.notices.append(
            f"{dropped_count:,} row(s) with a blank or infinite input were left out."
        )
    return restricted


def _check_held_out_scores(model: TableModel) -> None:
    """The fit keeps the formula finite on the training rows, but not on the others."""
    scores = model.card.metrics.held_out
    if scores and scores.mae is None:
        raise InputError(
            "no_usable_model",
            "The fitted formula is undefined or infinite at some held-out rows. Fit all rows by "
            'leaving "split" out, or set "bounds" that keep its logarithms and roots defined.',
        )
