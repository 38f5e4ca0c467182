"""Fit a request's typed expressions to a table's training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.sparse.csgraph import connected_components

from kan_engine.arrays import Array, IndexArray
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import format_names
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Number,
    collect_constants,
    collect_variables,
    map_leaves,
    with_constants,
)
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.stats.intervals import ErrorBand
from kan_engine.stats.likelihood import build_outlier_notices
from kan_engine.symbolic.display import ErrorFunction, make_error_function
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.rounding import round_constants
from kan_engine.tasks.table.constants_report import ConstantsFit
from kan_engine.tasks.table.dataset import TableDataset, subsample_rows
from kan_engine.tasks.table.formula_samples import FormulaSampler
from kan_engine.tasks.table.typed.estimation import ConstantEstimator, UndefinedFormulaError
from kan_engine.tasks.table.typed.notices import iter_fit_notices, iter_name_notices
from kan_engine.tasks.table.typed.report import describe_typed_constants
from kan_engine.tasks.table.typed.uncertainty import estimate_uncertainty, find_inert_constants

MAX_JACOBIAN_ENTRIES = 100_000_000
MAX_DISPLAY_ROWS = 10_000


@dataclass
class TypedFit:
    """The fitted expressions and their diagnostics. Keys are targets, unless stated otherwise."""

    expressions: dict[str, Expression] = field(default_factory=dict)
    groups: list[ConstantsFit] = field(default_factory=list)
    """One for each set of expressions that share constants."""
    likelihoods: dict[str, LikelihoodSummary] = field(default_factory=dict)
    stds: dict[str, Array] = field(default_factory=dict)
    """Of the noise in every row of the dataset. Infinite in rows that were not fitted."""
    outlier_rows: dict[str, IndexArray] = field(default_factory=dict)
    error_bands: dict[str, ErrorBand] = field(default_factory=dict)
    """From leave-one-out residuals, for a run that holds no rows out."""
    error_functions: dict[str, ErrorFunction] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    is_converged: bool = True


def fit_typed_expressions(dataset: TableDataset, spec: FormulaSpec) -> TypedFit:
    """Fit each set of expressions that share constants. Call it with NumPy's warnings off."""
    inputs = [column.name for column in dataset.inputs if column.is_numeric]
    expressions, fit = spec.parse_expressions(tuple(inputs)), TypedFit()
    fixed = get_fixed_constants(spec)
    free = {
        name: map_leaves(tree, partial(_fix_constant, fixed)) for name, tree in expressions.items()
    }
    values = dict(fixed)
    for group in _group_by_shared_constants(free):
        values |= _fit_group(dataset, spec, group, fit)
    fit.expressions = {name: with_constants(tree, values) for name, tree in expressions.items()}
    fit.notices = [
        *iter_name_notices(spec, expressions.values(), inputs),
        *fit.notices,
        *build_outlier_notices(fit.likelihoods),
    ]
    return fit


def get_fixed_constants(spec: FormulaSpec) -> dict[str, float]:
    """Return the constants that equal bounds fix."""
    pairs = spec.bounds.items()
    return {name: lower for name, (lower, upper) in pairs if lower is not None and lower == upper}


def select_complete_rows(
    dataset: TableDataset, variables: Sequence[str], rows: IndexArray
) -> IndexArray:
    """Return the `rows` in which none of the inputs `variables` is missing."""
    columns = dataset.select_inputs(variables).inputs
    return rows[np.isfinite(dataset.get_cells(columns, rows)).all(axis=1)] if columns else rows


def _fit_group(
    dataset: TableDataset, spec: FormulaSpec, expressions: Mapping[str, Expression], fit: TypedFit
) -> dict[str, float]:
    """Add the diagnostics of `expressions` to `fit`, and return their constants."""
    targets, variables = list(expressions), collect_variables(expressions.values())
    rows = select_complete_rows(dataset, variables, dataset.split.train)
    sampler = FormulaSampler(dataset.select_inputs(variables or [dataset.inputs[0].name]))
    problem = _build_problem(sampler, spec, expressions, rows)
    target_rows = [rows[~np.isnan(values)] for values in problem.targets]
    samples = list(map(sampler.build_sample, targets, target_rows))
    estimator = ConstantEstimator(problem, samples, spec.guesses, dataset.job.spec.seed)
    try:
        estimation = estimator.estimate_constants(dataset.job.progress)
    except UndefinedFormulaError as error:
        cell = np.isfinite(problem.predict_cells(error.constants)).argmin()
        raise InputError(
            "formula_undefined",
            f"The formula for {targets[problem.cell_outputs[cell]]!r} is undefined or infinite at "
            f"some rows from every start tried, such as row {rows[problem.cell_rows[cell]] + 1}. "
            'Check its logarithms, roots and divisions against the data, or give "guesses".',
        ) from None
    uncertainty = estimate_uncertainty(problem, estimation)
    if uncertainty.undetermined and (
        inert := find_inert_constants(problem, uncertainty.undetermined)
    ):
        raise InputError(
            "no_usable_model",
            f"No prediction depends on {format_names(inert)}, so the fit cannot move from its "
            "start. Check for a term that cancels or a column of zeros. Remove the constant, or "
            'fix it with equal "bounds".',
        )
    confidence = dataset.job.spec.confidence
    fit.groups.append(
        describe_typed_constants(problem, samples, estimation, uncertainty, confidence)
    )
    fit.notices += iter_fit_notices(targets, estimation, uncertainty)
    fit.is_converged &= estimation.is_converged
    for index, (name, likelihood) in enumerate(zip(targets, estimation.likelihoods, strict=True)):
        sample, mask = samples[index], problem.cell_outputs == index
        fit.likelihoods[name] = likelihood.build_summary(target_rows[index])
        fit.outlier_rows[name] = target_rows[index][likelihood.outlier_mask]
        fit.stds[name] = np.full(len(dataset.job.frame), np.inf)
        fit.stds[name][target_rows[index]] = uncertainty.cell_stds[mask]
        residuals = (sample.observed - likelihood.predicted) / (1 - uncertainty.leverages[mask])
        if uncertainty.degrees_of_freedom > 0:
            predicted = likelihood.predicted[~likelihood.outlier_mask]
            actual = predicted + residuals[~likelihood.outlier_mask]
            fit.error_bands[name] = ErrorBand.from_predictions(predicted, actual)
        shown = subsample_rows(np.flatnonzero(~likelihood.outlier_mask), MAX_DISPLAY_ROWS)
        weights = estimation.weights[mask][shown]
        fit.error_functions[name] = make_error_function(
            sampler.input_names,
            sample.columns[:, shown],
            {name: sample.observed[shown]},
            {name: weights / weights.max()},
        )
    return _round_constants(problem, estimation.constants)


def _build_problem(
    sampler: FormulaSampler,
    spec: FormulaSpec,
    expressions: Mapping[str, Expression],
    rows: IndexArray,
) -> ConstantProblem:
    dataset = sampler.dataset
    indices = [dataset.task.target_names.index(name) for name in expressions]
    targets = dataset.get_targets(rows).T[indices]
    for name, values in zip(expressions, targets, strict=True):
        if np.isnan(values).all():
            raise InputError(
                "too_few_rows",
                f"No training row has both {name!r} and every column that its formula reads.",
            )
    width = len(collect_constants(expressions.values())) + len(sampler.input_names)
    if targets.size * width > MAX_JACOBIAN_ENTRIES:
        raise InputError(
            "formula_too_large",
            f"{targets.size:,} values times {width} constants and inputs exceed the limit of "
            f"{MAX_JACOBIAN_ENTRIES:,}. Fit fewer rows or fewer constants.",
        )
    inputs = [column for column in dataset.inputs if column.is_numeric]
    columns = dataset.get_cells(inputs, rows).T
    return ConstantProblem(
        list(expressions.values()), sampler.input_names, columns, targets, spec.bounds
    )


def _round_constants(problem: ConstantProblem, constants: Array) -> dict[str, float]:
    values = dict(zip(problem.names, constants.tolist(), strict=True))
    rounded = collect_constants(
        round_constants(with_constants(tree, values)) for tree in problem.expressions
    )
    clipped = problem.clip_constants(np.array([rounded[name] for name in problem.names]))
    return dict(zip(problem.names, clipped.tolist(), strict=True))


def _fix_constant(values: Mapping[str, float], leaf: Expression) -> Expression:
    return Number(values[leaf.name]) if isinstance(leaf, Constant) and leaf.name in values else leaf


def _group_by_shared_constants(
    expressions: Mapping[str, Expression],
) -> list[dict[str, Expression]]:
    names = [collect_constants([tree]).keys() for tree in expressions.values()]
    count, labels = connected_components(np.array([[bool(a & b) for b in names] for a in names]))
    groups: list[dict[str, Expression]] = [{} for _ in range(count)]
    for label, (name, tree) in zip(labels, expressions.items(), strict=True):
        groups[label][name] = tree
    return groups
