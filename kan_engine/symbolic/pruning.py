"""Simplify a fitted form: round its exponents, prune its terms and snap its constants."""

import math
from collections.abc import Iterator

import numpy as np

from kan_engine.symbolic.forms import (
    Factor,
    Term,
    iter_terms,
    normalize_form,
    replace_at_path,
    unfreeze_coefficients,
)
from kan_engine.symbolic.layout import compute_magnitude
from kan_engine.symbolic.problem import Candidate, FormLinearization, RegressionProblem
from kan_engine.symbolic.rewrites import shorten_form
from kan_engine.symbolic.rounding import MAX_SNAP_Z_SCORE, SnapProposal, propose_snap, snap_greedily
from kan_engine.symbolic.tidy import rescale_brackets

_HALF_INTEGERS = np.arange(-16, 17) / 2


class Estimates:
    """A fit's parameters. Fixing one updates the others by Gaussian conditioning."""

    def __init__(self, linearization: FormLinearization) -> None:
        self.linearization, self.compiled = linearization, linearization.compiled
        self.values, self.free_mask = (
            linearization.compiled.values.copy(),
            linearization.compiled.free_mask.copy(),
        )
        self._covariance = linearization.covariance.copy()

    def get_standard_error(self, index: int) -> float:
        free_position = self.linearization.free_indices.index(index)
        return math.sqrt(max(self._covariance[free_position, free_position], 1e-300))

    def fix_value(self, index: int, value: float) -> None:
        free_position = self.linearization.free_indices.index(index)
        column = self._covariance[free_position].copy()
        if column[free_position] > 0:
            self.values[self.linearization.free_indices] += (
                column * (value - self.values[index]) / column[free_position]
            )
            self._covariance -= np.outer(column, column / column[free_position])
        self._covariance[free_position] = self._covariance[:, free_position] = 0
        self.values[index], self.free_mask[index] = value, False

    def refit_form(self) -> Candidate | None:
        """Refit from the conditioned values or, if that fits poorly, from the original ones."""
        problem, compiled = self.linearization.problem, self.compiled
        original_values = np.where(self.free_mask, compiled.values, self.values)
        log_rmse = 0.5 * math.log(np.mean(self.linearization.residual**2) + problem.error_floor**2)
        best = None
        for values in (self.values, original_values):
            fitted = problem.fit_form(normalize_form(compiled.rebuild_form(values, self.free_mask)))
            if fitted and (not best or fitted.log_rmse < best.log_rmse):
                best = fitted
            if best and best.log_rmse < log_rmse + 0.7:
                break
        return best


def simplify_candidate(
    problem: RegressionProblem, candidate: Candidate, sample_size: float
) -> Iterator[Candidate]:
    """Yield simpler fits. A term is pruned if that lowers the score at `sample_size`."""
    if any(f.free for _, term in iter_terms(candidate.form) for f in term.factors):
        linearization = problem.linearize(candidate.form)
        rounded = _round_powers(linearization, max_z_score=math.inf)
        is_worse = not rounded or rounded.compute_score(sample_size) > candidate.compute_score(
            sample_size
        )
        if is_worse and (
            partly_rounded := _round_powers(linearization, max_z_score=MAX_SNAP_Z_SCORE)
        ):
            yield from _prune_terms(problem, partly_rounded, sample_size)
        if not rounded:
            return
        candidate = rounded
    yield from _prune_terms(problem, candidate, sample_size)


def _round_powers(linearization: FormLinearization, max_z_score: float) -> Candidate | None:
    """Round exponents to half-integers in order of precision, conditioning on each."""
    estimates, description_length = (
        Estimates(linearization),
        linearization.problem.description_length,
    )
    lengths = np.array(
        [description_length.measure_power(power) + 1 if power else 0.0 for power in _HALF_INTEGERS]
    )
    pending = [
        index
        for index in linearization.free_indices
        if isinstance(linearization.compiled.owners[index], Factor)
    ]
    while pending:
        index = min(pending, key=estimates.get_standard_error)
        pending.remove(index)
        value, error = estimates.values[index], estimates.get_standard_error(index)
        tolerance = min(max(error, 0.17 if max_z_score == math.inf else 0), 0.3)
        nearest = _HALF_INTEGERS[
            np.argmin(lengths + 0.5 * ((_HALF_INTEGERS - value) / tolerance) ** 2)
        ]
        if abs(nearest - value) < max_z_score * error:
            estimates.fix_value(index, float(nearest))
    return estimates.refit_form()


def _prune_terms(
    problem: RegressionProblem, candidate: Candidate, sample_size: float
) -> Iterator[Candidate]:
    while True:
        yield candidate
        estimates = Estimates(problem.linearize(candidate.form))
        score = candidate.compute_score(sample_size)
        for smaller in _iter_pruned_fits(estimates, sample_size):
            if smaller and smaller.compute_score(sample_size) < score:
                candidate = smaller
                break
        else:
            return


def _iter_pruned_fits(estimates: Estimates, sample_size: float) -> Iterator[Candidate | None]:
    """Drop each small term with a fixed coefficient, which has no Wald test, then a fitted one."""
    linearization = estimates.linearization
    form, problem = linearization.compiled.form, linearization.problem
    for path, term in iter_terms(form):
        if not term.free:
            magnitude = np.abs(linearization.get_value(path)).max()
            total = np.abs(linearization.get_value(path[:-1])).mean()
            if magnitude < problem.config.negligible_fraction * total:
                remainder = normalize_form(replace_at_path(form, path, ()))
                yield problem.fit_form(unfreeze_coefficients(remainder))
    yield _drop_weakest_term(estimates, sample_size)


def _drop_weakest_term(estimates: Estimates, sample_size: float) -> Candidate | None:
    """Drop the term with the largest predicted score reduction (a Wald test), if any."""
    problem, savings = estimates.linearization.problem, {}
    for index, owner in enumerate(estimates.compiled.owners):
        if isinstance(owner, Term) and owner.free:
            z_score = estimates.values[index] / estimates.get_standard_error(index)
            log_rmse_increase = 0.5 * math.log1p(z_score**2 / problem.residual_count)
            savings[index] = (
                problem.description_length.measure_form((owner,)) - sample_size * log_rmse_increase
            )
    weakest = max(savings, key=savings.__getitem__, default=None)
    if weakest is None or savings[weakest] < 0:
        return None
    estimates.fix_value(weakest, 0.0)
    return estimates.refit_form()


def shorten_candidate(problem: RegressionProblem, candidate: Candidate) -> Candidate:
    form = shorten_form(candidate.form, problem.description_length)
    return candidate._replace(form=form, length=problem.description_length.measure_formula(form))


def snap_constants(problem: RegressionProblem, candidate: Candidate) -> Candidate:
    """Fix the parameters that are more likely simple numbers than not, and refit the others."""

    dimensions = problem.description_length.dimensions

    def propose_snaps(fit: Candidate) -> Iterator[SnapProposal[Term | Factor]]:
        estimates = Estimates(problem.linearize(fit.form))
        compiled = estimates.compiled
        proposals: list[SnapProposal[Term | Factor] | None] = []
        dimensional_paths = dimensions.find_dimensional_terms(fit.form) if dimensions else []
        dimensional = {compiled.coefficient_indices[path] for path in dimensional_paths}
        for index in estimates.linearization.free_indices:
            owner = compiled.owners[index]
            unit = _get_parameter_unit(owner)
            value = float(estimates.values[index] / unit)
            error = estimates.get_standard_error(index) / unit
            if isinstance(owner, Factor) and abs(value) < MAX_SNAP_Z_SCORE * error:
                proposals.append(SnapProposal(owner, 0.0, log_odds=-math.log(error)))
            elif isinstance(owner, Factor) or not (owner.has_free_powers or index in dimensional):
                proposals.append(propose_snap(owner, value, error))
            else:
                proposals.append(None)
        # A law with measured constants seldom has simple coefficients as well.
        min_log_odds = problem.config.measured_constant_penalty * min(proposals.count(None), 3)
        for proposal in filter(None, proposals):
            if isinstance(proposal.key, Factor) or proposal.log_odds > min_log_odds:
                yield proposal

    def apply_snap(
        fit: Candidate, proposal: SnapProposal[Term | Factor]
    ) -> tuple[Candidate, float] | None:
        estimates = Estimates(problem.linearize(fit.form))
        index = estimates.compiled.owners.index(proposal.key)
        estimates.fix_value(index, proposal.snapped_value * _get_parameter_unit(proposal.key))
        if not (snapped := estimates.refit_form()):
            return None
        return snapped, problem.residual_count * (snapped.log_rmse - fit.log_rmse)

    def unfreeze_units(fit: Candidate) -> Candidate:
        if not dimensions:
            return fit
        return problem.fit_form(dimensions.unfreeze_dimensional_terms(fit.form)) or fit

    # Snap the constants as they will be written.
    candidate = unfreeze_units(candidate._replace(form=rescale_brackets(candidate.form)))
    snapped = snap_greedily(candidate, propose_snaps, apply_snap)
    return unfreeze_units(shorten_candidate(problem, snapped))


def _get_parameter_unit(owner: Term | Factor) -> float:
    """Return the ratio of a compiled parameter to its value in the user's units."""
    return compute_magnitude(owner.factors) if isinstance(owner, Term) else 1.0
