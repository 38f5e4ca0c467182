"""The constants that one simulation uses: fitted, replaced, or those of one subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.random_effects import RandomEffect, augment_system
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.kernels.tape import compile_tape, run_tape
from kan_engine.models.ode_events import make_simulation_error
from kan_engine.models.ode_population import Population
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.spec.expression import Expression, collect_constants, with_constants


@dataclass(frozen=True)
class Subject:
    """A model's constants, with a normal distribution of the deviations of `effects`."""

    task: OdeTask
    fitted_field: VectorField
    constants: Mapping[str, float]
    """The population's values, or those that the request sets."""
    replaced_names: frozenset[str]
    effects: tuple[RandomEffect, ...]
    deviations: Array
    responses: Array | None
    """`Population.responses` of a fitted subject, and None for a new one."""
    covariance: Array

    @classmethod
    def from_request(
        cls,
        task: OdeTask,
        field: VectorField,
        fitted: Mapping[str, float],
        population: Population | None,
        replaced: Mapping[str, float],
        label: str | float | None,
    ) -> Self:
        if unknown := tuple(name for name in replaced if name not in fitted):
            raise InputError(
                "unknown_constant",
                f'"constants" names {format_names(unknown)}, but the fitted constants are '
                f'{format_names(tuple(fitted)) or "none"}. A column\'s value belongs in "initial".',
            )
        common = task, field, {**fitted, **replaced}, frozenset(replaced)
        if not population:
            if label is not None:
                raise make_simulation_error('"series" needs a model with "per_series" constants.')
            return cls(*common, (), np.zeros(0), None, np.zeros((0, 0)))
        kept = [k for k, effect in enumerate(population.effects) if effect.name not in replaced]
        effects = tuple(population.effects[k] for k in kept)
        if label is None:
            return cls(
                *common, effects, np.zeros(len(kept)), None, np.diag(population.stds[kept] ** 2)
            )
        index = population.get_subject_index(label)
        deviations, responses = population.deviations[index], population.responses[index]
        covariance = population.covariances[index][np.ix_(kept, kept)]
        return cls(*common, effects, deviations[kept], responses[kept], covariance)

    @cached_property
    def own_constants(self) -> dict[str, float]:
        """`constants`, moved by the deviations."""
        return dict(self.constants) | {
            effect.name: effect.evaluate(self.constants[effect.name], deviation)[0].item()
            for effect, deviation in zip(self.effects, self.deviations[:, None], strict=True)
        }

    @cached_property
    def field(self) -> VectorField:
        """The vector field with `own_constants`."""
        field, known = self.fitted_field, self.fitted_field.known_rates
        if not (known and (self.effects or self.replaced_names)):
            return field
        values = np.array([self.own_constants[name] for name in known.constant_names])
        weights = field.weights.detach().clone()
        weights[field.network_weight_count :] = torch.from_numpy(values / known.constant_scales)
        return field.with_weights(weights)

    def build_system(self, rates: Sequence[Expression] | None = None) -> EquationSystem:
        """Return the formula, or `rates`, at fixed `constants`, with a state for each effect."""
        known = self.fitted_field.known_rates
        assert known
        rates = [with_constants(rate, self.constants) for rate in rates or known.expressions]
        bounds = {name: (value, value) for name, value in self.constants.items()}
        system = EquationSystem(rates, known.scaling.variables, bounds, self._bolus_factors)
        return augment_system(system, self.effects) if self.effects else system

    def apply_bolus_factors(self, data: Trajectories) -> Trajectories:
        """Return `data` with its boluses in the units of their states."""
        if data.boluses is None or not self._bolus_factors:
            return data
        factors = list(self._bolus_factors.values())
        constants = np.array([self.own_constants[name] for name in collect_constants(factors)])
        values = run_tape(compile_tape(factors, []), constants, np.zeros((0, 1)))[:, 0]
        if not np.isfinite(values).all():
            raise make_simulation_error('An event\'s "factor" is undefined at these "constants".')
        boluses = data.boluses.copy()
        boluses[:, [self.task.all_states.index(name) for name in self._bolus_factors]] *= values
        return replace(data, boluses=boluses)

    @cached_property
    def _bolus_factors(self) -> dict[str, Expression]:
        return self.task.build_bolus_factors()
