"""The optional keys "posterior" and "population" of an ODE model's state, in format 2.

As in `file_format`, the literals are the format, and readers raise `ValueError` or `LookupError`.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kan_engine.archive import State
from kan_engine.arrays import Array, as_array
from kan_engine.dynamics.equations.random_effects import RandomEffect
from kan_engine.dynamics.posterior import Posterior
from kan_engine.models.file_format import read_function, write_function
from kan_engine.models.ode_population import Population
from kan_engine.networks.formula import Formula
from kan_engine.stats.noise import NoiseModel


def write_posterior(
    posterior: Posterior | None, population: Population | None, variables: Sequence[str]
) -> State:
    state: State = {}
    if posterior:
        state["posterior"] = {
            "constants": posterior.constant_names,
            "factor": torch.tensor(posterior.factor),
            "degrees_of_freedom": posterior.degrees_of_freedom,
            "initial_stds": torch.tensor(posterior.initial_stds),
            "noise": torch.tensor(np.array(posterior.noise)),
            "undetermined": posterior.undetermined_names,
        }
    if posterior and posterior.rates:
        formula = Formula(posterior.rates, variables)
        state["posterior"]["rates"] = write_function(formula)
    if population:
        state["population"] = {
            "effects": [[e.name, e.distribution, e.origin, e.width] for e in population.effects],
            "stds": torch.tensor(population.stds),
            "start_time": population.start_time,
            "labels": population.labels,
            "checksums": population.checksums,
            "deviations": torch.tensor(population.deviations),
            "responses": torch.tensor(population.responses),
            "covariances": torch.tensor(population.covariances),
        }
    return state


def read_posterior(
    state: State, network_weight_count: int, variables: Sequence[str], state_count: int
) -> tuple[Posterior | None, Population | None]:
    if not (stored := state.get("posterior")):
        return None, None
    names, rank = tuple(map(str, stored["constants"])), stored["factor"].shape[-1]
    posterior = Posterior(
        constant_names=names,
        factor=_read_array(stored, "factor", network_weight_count + len(names) + state_count, rank),
        degrees_of_freedom=float(stored["degrees_of_freedom"]),
        initial_stds=_read_array(stored, "initial_stds", state_count),
        noise=NoiseModel(*_read_array(stored, "noise", 3, state_count)),
        undetermined_names=tuple(map(str, stored["undetermined"])),
    )
    if "rates" in stored:
        formula = read_function(stored["rates"])
        if not isinstance(formula, Formula) or (
            formula.variables,
            formula.output_count,
            set(formula.constant_names),
        ) != (tuple(variables), state_count, set(names)):
            raise ValueError("its posterior's rates do not match its variables and constants.")
        posterior = posterior._replace(rates=formula.expressions)
    if not (stored := state.get("population")):
        return posterior, None
    effects = tuple(
        RandomEffect(name, distribution, float(origin), float(width))
        for name, distribution, origin, width in stored["effects"]
    )
    subjects = dict(zip(map(str, stored["labels"]), map(int, stored["checksums"]), strict=True))
    shape = len(subjects), len(effects)
    return posterior, Population(
        effects=effects,
        stds=_read_array(stored, "stds", len(effects)),
        start_time=None if stored["start_time"] is None else float(stored["start_time"]),
        labels=tuple(subjects),
        checksums=tuple(subjects.values()),
        deviations=_read_array(stored, "deviations", *shape),
        responses=_read_array(stored, "responses", *shape, rank),
        covariances=_read_array(stored, "covariances", *shape, len(effects)),
    )


def _read_array(stored: State, key: str, *shape: int) -> Array:
    array = as_array(stored[key])
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"its {key} must be finite with shape {shape}, got {array.shape}.")
    return array
