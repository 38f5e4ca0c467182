"""Rank typed equations that were fitted to the same values, by an information criterion."""

import math
from collections.abc import Mapping
from typing import Any

from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard
from kan_engine.spec.columns import Profile
from kan_engine.spec.comparison import ComparisonSpec, EquationRank, EquationSpec, Ranking
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.run import RunSpec
from kan_engine.spec.tables import RegressionTask

ODE_MODEL_FIELDS = ("hidden_states", "initial", "events", "per_series")
"""The fields of an ODE task that an equation may replace."""
MAX_INDISTINCT_DELTA = 2.0


def plan_equation_runs(spec: ComparisonSpec, profile: Profile) -> dict[str, RunSpec]:
    """Return the run of each equation, by its label."""
    shared = {name: getattr(spec, name) for name in ("training", "split", "seed", "confidence")}
    runs = {}
    for label, equation in spec.equations.items():
        try:
            runs[label] = RunSpec(**shared, **_build_model_fields(spec, equation))
            if not is_typed_run(runs[label].resolve_columns(profile)):
                raise InputError("invalid_formula", "Give an expression for every target.")
        except InputError as error:
            raise InputError(error.code, f"Equation {label!r}: {error}") from None
    return runs


def is_typed_run(spec: RunSpec) -> bool:
    """Return whether a resolved run only fits the constants of typed equations."""
    return spec.task.is_typed if isinstance(spec.task, OdeTask) else spec.is_formula_only


def describe_fitted_data(spec: RunSpec) -> dict[str, Any]:
    """Return the fields of a typed run's task that decide which values its likelihood covers."""
    names = {"kind", "targets", "time", "states", "series", "weight"}
    return spec.task.model_dump(include=names)


def format_equations(spec: RunSpec) -> str:
    """Return a label for a typed run, such as `v = a*S/(k + S)`."""
    if isinstance(spec.task, OdeTask):
        return "; ".join(f"{state}' = {rate}" for state, rate in spec.task.known.items())
    assert isinstance(spec.formula, FormulaSpec)
    return "; ".join(f"{target} = {text}" for target, text in spec.formula.expressions.items())


def rank_equations(cards: Mapping[str, ModelCard]) -> Ranking:
    """Rank by AICc, or by AIC if an equation has too many constants for the correction."""
    statistics = {
        label: card.fit_statistics
        for label, card in cards.items()
        if card.fit_statistics and card.fit_statistics.aic is not None
    }
    count = max((each.observations for each in statistics.values()), default=0)
    ranked = {label: each for label, each in statistics.items() if each.observations == count}
    warnings = [
        f"{label!r} is not ranked, since it has no likelihood of the same {count:,} values."
        for label in cards
        if label not in ranked
    ]
    uses_aicc = all(each.aicc is not None for each in ranked.values())
    scores = {
        label: (each.aicc if uses_aicc else each.aic) or 0.0 for label, each in ranked.items()
    }
    labels = sorted(scores, key=scores.__getitem__)
    deltas = [scores[label] - scores[labels[0]] for label in labels]
    total = sum(math.exp(-delta / 2) for delta in deltas)
    if len(deltas) > 1 and deltas[1] < MAX_INDISTINCT_DELTA:
        warnings.append(f"The data hardly prefers {labels[0]!r} to {labels[1]!r}.")
    return Ranking(
        criterion="aicc" if uses_aicc else "aic",
        equations=tuple(
            EquationRank(
                label=label,
                delta=delta,
                weight=math.exp(-delta / 2) / total,
                statistics=ranked[label].model_copy(update={"correlations": {}}),
            )
            for label, delta in zip(labels, deltas, strict=True)
        ),
        warnings=tuple(warnings),
    )


def _build_model_fields(spec: ComparisonSpec, equation: EquationSpec) -> dict[str, Any]:
    task, settings = spec.task, {"guesses": equation.guesses, "bounds": equation.bounds}
    replaced = {name: getattr(equation, name) for name in ODE_MODEL_FIELDS}
    replaced = {name: value for name, value in replaced.items() if value is not None}
    if isinstance(task, OdeTask):
        update = {"known": task.known | equation.expressions, "learned": ()} | replaced
        update |= {name: getattr(task, name) | values for name, values in settings.items()}
        return {"task": task.model_copy(update=update)}
    if not isinstance(task, RegressionTask):
        raise InputError("invalid_formula", '"equations" are for regression and ODE tasks.')
    if replaced:
        raise InputError("invalid_formula", f'"{next(iter(replaced))}" is for an ODE task.')
    return {"task": task, "formula": FormulaSpec(expressions=equation.expressions, **settings)}
