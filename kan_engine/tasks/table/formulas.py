"""A formula for each target of a table, as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.models.table import TableModel
from kan_engine.networks.formula import Formula
from kan_engine.spec.expression import (
    Expression,
    collect_constants,
    collect_variables,
)
from kan_engine.spec.formula import CategoryConstant, FormCertainty, FormulaSpec
from kan_engine.spec.noise import MAX_LISTED_OUTLIERS, LikelihoodSummary
from kan_engine.spec.tables import RegressionTask
from kan_engine.stats.likelihood import Likelihood, build_outlier_notices, select_likelihood
from kan_engine.symbolic.certainty import assess_certainty, build_certainty_notices
from kan_engine.symbolic.config import DEFAULT_SEARCH_CONFIG
from kan_engine.symbolic.conversion import generate_constant_names, rename_constants
from kan_engine.symbolic.description_length import (
    DescriptionLength,
)
from kan_engine.symbolic.display import compute_rms, evaluate_on_columns, make_error_function
from kan_engine.symbolic.formatting import describe_formulas
from kan_engine.symbolic.origins import select_origin
from kan_engine.symbolic.problem import RegressionProblem, describe_inputs
from kan_engine.symbolic.rounding import round_constants
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.symbolic.simplification import simplify_expression
from kan_engine.symbolic.weighting import TargetSample
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.constants_report import (
    ConstantsFit,
    attach_constants_report,
    collect_standard_errors,
    describe_searched_constants,
)
from kan_engine.tasks.table.dataset import subsample_rows
from kan_engine.tasks.table.formula_options import FormulaOption, OptionSearch
from kan_engine.tasks.table.formula_samples import FormulaSampler
from kan_engine.tasks.table.formula_units import attach_units
from kan_engine.tasks.table.likelihood import build_screened_dataset
from kan_engine.tasks.table.preprocessing import fit_decoding, fit_identity_scaling
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.tasks.table.report import MAX_SCORED_ROWS, build_table_model

CONFIG = DEFAULT_SEARCH_CONFIG
MIN_RELATIVE_NOISE = 1e-7
"""Exact formulas that differ by less than this are one form."""


class TableFormulaSearch:
    """Searches, selects and describes the formulas of a regression job."""

    def __init__(self, job: Job, spec: FormulaSpec) -> None:
        self.job, self.spec, self.dataset = job, spec, build_screened_dataset(job)
        self.sampler = FormulaSampler(self.dataset, reads_categories=True)
        self.target_names = self.dataset.task.target_names
        self.input_names = self.sampler.input_names

    def find_model(
        self,
        given: Mapping[str, Expression] | None = None,
        given_fits: Sequence[ConstantsFit] = (),
    ) -> TableModel | None:
        """Search for each target's formula. Return None without number inputs or training rows.

        Args:
            given: Fitted expressions of the targets that need no search.
            given_fits: The reports on their constants.
        """
        train = subsample_rows(self.dataset.split.train, CONFIG.final_row_count)
        train = np.random.default_rng(self.job.spec.seed).permutation(train)
        if not self.sampler.number_names:
            return None
        rows = {name: self.sampler.select_rows(name, train) for name in self.target_names}
        if not all(map(len, rows.values())):
            return None
        given = given or {}
        chosen, alternatives, certainties, selected_constants = dict(given), {}, {}, []
        labels = generate_constant_names([*self.input_names, *collect_constants(given.values())])
        pending = [name for name in self.target_names if name not in given]
        for index, name in enumerate(pending):
            with self.job.progress.limit_fraction(1 / (len(pending) - index)):
                options = self._find_options(name, rows[name])
            best, certainties[name] = self._select_option(name, options)
            chosen[name] = rename_constants(best.expression, labels)
            alternatives[name] = [chosen[name] if o == best else o.expression for o in options]
            selected_constants += _describe_selectors(best, chosen[name])
        expressions = {name: chosen[name] for name in self.target_names}
        model = self._build_model(expressions, alternatives, pending, given_fits)
        assert model.card.formula
        update = {"certainty": certainties, "by_category": tuple(selected_constants)}
        model = model.with_card(formula=model.card.formula.model_copy(update=update))
        return model.with_notices(*build_certainty_notices(certainties))

    def build_simplified_model(self, expressions: Sequence[Expression]) -> TableModel:
        """Refit and simplify one expression for each target, and return their model."""
        labels, simplified = generate_constant_names(self.input_names), {}
        names = self.sampler.number_names
        description_length = DescriptionLength.for_table(len(names))
        ranges = self.sampler.input_ranges.tolist()
        origins = [select_origin(low, high, CONFIG.far_offset_ratio) for low, high in ranges]
        for name, expression in zip(self.target_names, expressions, strict=True):
            sample = self._build_sample(name, self.dataset.split.train)
            weights = sample.compute_weights(self._select_likelihood(expression, sample))
            columns = sample.columns[: len(names)]
            inputs = describe_inputs(columns, origins)
            problem = RegressionProblem(
                inputs, columns, sample.observed, description_length, weights=weights
            )
            shortest = simplify_expression(expression, names, problem)
            simplified[name] = rename_constants(round_constants(shortest), labels)
        return self._build_model(simplified, {}, self.target_names, ())

    def _find_options(self, target: str, rows: IndexArray) -> list[FormulaOption]:
        task = self.dataset.task
        assert isinstance(task, RegressionTask)
        units, _ = task.resolve_units([*self.sampler.number_names, target])
        search_space = SearchSpace.from_spec(self.spec, self.job.progress)
        sample, seed = self.sampler.build_sample(target, rows), self.job.spec.seed
        search = OptionSearch(self.sampler, sample, search_space, units, units.get(target), seed)
        return search.find_options()

    def _select_option(
        self, target: str, options: Sequence[FormulaOption]
    ) -> tuple[FormulaOption, FormCertainty]:
        """Return the shortest description of the training and validation rows, with no refit."""
        non_test = self.dataset.split.non_test
        rmses = self._compute_rmses(target, non_test, [each.expression for each in options])
        options = [each for each, rmse in zip(options, rmses, strict=True) if rmse < np.inf]
        sample = self._build_sample(target, non_test)
        likelihood = self._select_likelihood(options[0].expression, sample)
        weights = sample.compute_noise_weights(likelihood)
        sample_size = min(len(sample.observed), CONFIG.max_selection_sample_size)

        def compute_score(option: FormulaOption) -> float:
            predicted = self._predict_sample(option.expression, sample)
            log_error = sample.compute_log_error(predicted, weights, likelihood.loss.is_robust)
            return sample_size * log_error + option.length

        def compute_noise_stds(values: Array) -> Array:
            sigma = sample.measurements.sigma
            stds = likelihood.noise.compute_std(values) * (1 if sigma is None else np.median(sigma))
            magnitudes = np.abs(values) + compute_rms(sample.observed * weights) / weights.max()
            return np.hypot(stds, MIN_RELATIVE_NOISE * magnitudes)

        scores = {option: compute_score(option) for option in options}
        best = min(options, key=scores.__getitem__)
        certainty = assess_certainty(
            {option.expression: score for option, score in scores.items()},
            best.expression,
            self.input_names,
            sample.columns,
            compute_noise_stds,
        )
        return best, certainty

    def _build_model(
        self,
        expressions: Mapping[str, Expression],
        alternatives: Mapping[str, Sequence[Expression]],
        fitted_targets: Sequence[str],
        given_fits: Sequence[ConstantsFit],
    ) -> TableModel:
        """Score the expressions as they are. `fitted_targets` are those that this class fitted."""
        dataset, split = self.dataset, self.dataset.split
        used = collect_variables(expressions.values()) or self.input_names[:1]
        encoding = self.sampler.build_encoding(used)
        function = Formula(list(expressions.values()), [f.name for f in encoding.features])
        problem = TableProblem(dataset, encoding, fit_decoding(dataset, fit_identity_scaling))
        model = build_table_model(problem, function)
        fits, summaries, error_functions = [*given_fits], {}, {}
        for name, expression in expressions.items():
            rows = self.sampler.select_rows(
                name, subsample_rows(split.non_test, CONFIG.final_row_count)
            )
            sample = self.sampler.build_sample(name, rows)
            likelihood = self._select_likelihood(expression, sample)
            weights = sample.compute_weights(likelihood) * ~likelihood.outlier_mask
            error_functions[name] = make_error_function(
                self.input_names, sample.columns, {name: sample.observed}, {name: weights}
            )
            if name in fitted_targets:
                summaries[name] = _merge_summaries(
                    likelihood.build_summary(rows), dataset.likelihoods[name]
                )
            if name in fitted_targets and len(train := np.flatnonzero(np.isin(rows, split.train))):
                fits.append(
                    describe_searched_constants(
                        expression,
                        self.input_names,
                        sample,
                        likelihood,
                        train,
                        self.job.spec.confidence,
                    )
                )
        scored = next(rows for rows in (split.test, split.validation, split.train) if len(rows))
        text = describe_formulas(
            expressions,
            self.input_names,
            collect_standard_errors(fits),
            {
                name: list(zip(each, self._compute_rmses(name, scored, each), strict=True))
                for name, each in alternatives.items()
            },
            lambda rounded: np.array([error_functions[n]({n: e}) for n, e in rounded.items()]),
        )
        screening_notices = build_outlier_notices(dataset.likelihoods)
        notices = build_outlier_notices(summaries)
        notices += [each for each in model.card.notices if each not in screening_notices]
        read = {category.column for category in self.sampler.categories}
        if others := [repr(c.name) for c in dataset.inputs if not (c.is_numeric or c.name in read)]:
            notices.append(f"The formula search did not read the categories {', '.join(others)}.")
        notices += [
            f"In the formula, {column.name!r} is in seconds since 1970 (UTC)."
            for column in encoding.columns
            if column.type == "datetime"
        ]
        model = model.with_card(formula=text, likelihoods=summaries, notices=tuple(notices))
        return attach_units(attach_constants_report(model, fits, self.job.spec.confidence))

    def _compute_rmses(
        self, target: str, rows: IndexArray, expressions: Sequence[Expression]
    ) -> list[float]:
        """Return each expression's RMSE as on a card, or infinity if it is undefined."""
        rows = subsample_rows(rows, MAX_SCORED_ROWS)
        if not len(rows := self.sampler.select_rows(target, rows, drop_incomplete=False)):
            return [0.0] * len(expressions)
        sample, weights = (
            self.sampler.build_sample(target, rows),
            self.dataset.get_row_weights(rows),
        )
        factors = 1.0 if weights is None else np.sqrt(weights)
        return [
            compute_rms((self._predict_sample(each, sample) - sample.observed) * factors)
            for each in expressions
        ]

    def _build_sample(self, target: str, rows: IndexArray) -> TargetSample:
        rows = self.sampler.select_rows(target, subsample_rows(rows, CONFIG.final_row_count))
        return self.sampler.build_sample(target, rows)

    def _predict_sample(self, expression: Expression, sample: TargetSample) -> Array:
        return evaluate_on_columns(expression, self.input_names, sample.columns)

    def _select_likelihood(self, expression: Expression, sample: TargetSample) -> Likelihood:
        predicted = self._predict_sample(expression, sample)
        measurements = replace(
            sample.measurements, parameter_count=len(collect_constants([expression]))
        )
        if measurements.noise == "auto" and sample.is_fitted_exactly(predicted):
            measurements = replace(measurements, noise="constant")
        return select_likelihood(
            measurements,
            np.where(np.isfinite(predicted), predicted, sample.observed),
        )


def _describe_selectors(option: FormulaOption, renamed: Expression) -> list[CategoryConstant]:
    """`renamed` is the option's expression with its constants' final names."""
    old_names, new_names = (collect_constants([each]) for each in (option.expression, renamed))
    names = dict(zip(old_names, new_names, strict=True))
    return [
        CategoryConstant(
            column=column,
            constants={level: names[name] for level, name in zip(levels, constants, strict=True)},
        )
        for (column, levels), constants in option.selectors
    ]


def _merge_summaries(fitted: LikelihoodSummary, screened: LikelihoodSummary) -> LikelihoodSummary:
    """Add the outliers that were removed before the search to those that the formula shows."""
    return LikelihoodSummary(
        noise=fitted.noise,
        loss=screened.loss if fitted.loss == "squared" else fitted.loss,
        outlier_count=screened.outlier_count + fitted.outlier_count,
        outliers=(*screened.outliers, *fitted.outliers)[:MAX_LISTED_OUTLIERS],
    )
