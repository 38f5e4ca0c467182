"""Fit several typed equations to one table in this process, and rank them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from kan_engine.comparisons.equations import plan_equation_runs, rank_equations
from kan_engine.data.profile import parse_frame, profile_frame
from kan_engine.fitting import fit
from kan_engine.models.base import Model
from kan_engine.spec.base import InputError
from kan_engine.spec.comparison import ComparisonSpec, Ranking


class ComparedEquations(NamedTuple):
    ranking: Ranking
    models: dict[str, Model]
    """By label. An equation that could not be fitted has none, and a warning in `ranking`."""


def compare_equations(
    frame: pd.DataFrame, spec: ComparisonSpec | Mapping[str, Any]
) -> ComparedEquations:
    """Fit each of `spec.equations`. Raises `InputError` if the table or the spec cannot be used."""
    spec, frame = ComparisonSpec.model_validate(spec), parse_frame(frame)
    if not spec.equations:
        raise InputError("invalid_formula", 'Give the "equations" to compare.')
    models, failures = {}, []
    for label, run in plan_equation_runs(spec, profile_frame(frame)).items():
        try:
            models[label] = fit(frame, run).model
        except InputError as error:
            failures.append(f"{label!r} could not be fitted: {error}")
    ranking = rank_equations({label: model.card for label, model in models.items()})
    warnings = (*failures, *ranking.warnings)
    return ComparedEquations(ranking.model_copy(update={"warnings": warnings}), models)
