"""A trained ODE, which is simulated in the user's own units."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kan_engine.archive import State
from kan_engine.arrays import Array
from kan_engine.data.cells import Columns, read_cells
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectory_reader import ParsedTrajectories
from kan_engine.data.trajectory_splits import SampleSplit, read_and_split
from kan_engine.dynamics.posterior import Posterior
from kan_engine.dynamics.state_estimation import estimate_states
from kan_engine.models.base import Model, Prediction
from kan_engine.models.file_format import read_ode_state, write_ode_state
from kan_engine.models.ode_history import HistoryEstimator
from kan_engine.models.ode_population import Population
from kan_engine.models.ode_posterior_format import read_posterior, write_posterior
from kan_engine.models.ode_rates import evaluate_rates
from kan_engine.models.ode_replay import Replay as Replay
from kan_engine.models.ode_replay import Replayer
from kan_engine.models.ode_requests import RequestParser
from kan_engine.models.ode_simulation import Simulator, to_nullable_list
from kan_engine.models.ode_subject import Subject
from kan_engine.models.structure import ModelStructure, Port
from kan_engine.networks.ensemble import get_networks
from kan_engine.networks.function import Function
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.number_text import format_distinct
from kan_engine.spec.simulation import (
    Rates,
    RatesSpec,
    Simulation,
    Simulations,
    SimulationSpec,
    SimulationsSpec,
)
from kan_engine.spec.training import Marked, SplitSpec
from kan_engine.stats.noise import NoiseModel

RANGE_MARGIN = 0.05
"""A path may pass its training range by this fraction of it, as noise and turning points do."""
MAX_ATTRIBUTION_SAMPLES = 1000


class OdeModel(Model):
    """d(scaled states) / d(scaled time) = `function`(scaled variables)."""

    kind = "ode"
    description = "an ODE model"
    inference_method = "simulate"
    function: VectorField

    def __init__(
        self,
        card: ModelCard,
        function: VectorField,
        scaling: OdeScaling,
        noise: NoiseModel,
        mean_initial_state: Array,
        split: SplitSpec,
        posterior: Posterior | None = None,
        population: Population | None = None,
    ) -> None:
        super().__init__(card, function)
        self.scaling = scaling
        self.noise = noise
        self.mean_initial_state = mean_initial_state
        """The mean of the training trajectories' scaled starts."""
        self.split = split
        """The run's, by which a table that has its columns is read again."""
        self.posterior, self.population = posterior, population
        """Format 1 has neither."""
        task = card.task
        if not isinstance(task, OdeTask) or not isinstance(function, VectorField):
            raise ValueError(f"expected an ODE task and a vector field, got a {task.kind!r} task.")
        self.task = task
        states = (len(task.all_states),)
        sizes = {
            (function.output_count,),
            (scaling.state_count,),
            mean_initial_state.shape,
            *map(np.shape, noise),
        }
        names = (scaling.variables, function.input_count) == (task.variables, len(task.variables))
        if (
            not names
            or sizes != {states}
            or not np.isfinite(np.array([mean_initial_state, *noise])).all()
        ):
            raise ValueError("its columns do not match its function.")

    @property
    def constant_values(self) -> dict[str, float]:
        """The fitted constants, with the population's value for each of `per_series`."""
        reported = self.card.dynamics.constants if self.card.dynamics else {}
        values = {name: estimate.value for name, estimate in reported.items()}
        if known := self.function.known_rates:
            values |= zip(known.constant_names, known.constant_values.tolist(), strict=True)
        return values

    def simulate(self, request: SimulationSpec) -> Simulation:
        subject = self._build_subject(request.constants, request.series)
        return self._simulator.simulate(request, subject)

    def simulate_many(self, request: SimulationsSpec) -> Simulations:
        subject = self._build_subject(request.constants, request.series)
        return Simulations(data=self._simulator.simulate_many(request, subject))

    def rates(self, request: RatesSpec) -> Rates:
        points, states = self._request_parser.parse_points(request.rows), self.task.all_states
        rates, jacobians = evaluate_rates(self.function, self.scaling, points, request.derivatives)
        derivatives = None
        if jacobians is not None:
            derivatives = [
                {
                    state: dict(zip(self.scaling.variables, cells, strict=True))
                    for state, cells in zip(states, matrix, strict=True)
                }
                for matrix in to_nullable_list(jacobians)
            ]
        return Rates.model_construct(
            rates=[dict(zip(states, row, strict=True)) for row in to_nullable_list(rates)],
            derivatives=derivatives,
            warnings=self._collect_range_warnings(points),
        )

    @property
    def input_columns(self) -> Sequence[ModelColumn]:
        """The variables of the rates, hidden states included."""
        names = self.scaling.variables
        return [ModelColumn(name=name, type="number", role="input") for name in names]

    def predict(
        self, columns: Columns, *, interval: float | None = None, derivatives: bool = False
    ) -> Prediction:
        """With `derivatives`, return each state's rate and the Jacobian, as `rates` does."""
        if interval or not derivatives:
            raise self.make_wrong_kind_error("predict")
        points, states = read_cells(columns, self.input_columns), self.task.all_states
        if len(missing := np.argwhere(np.isnan(points))):
            name = self.scaling.variables[missing[0, 1]]
            raise InputError("missing_input", f"Row {missing[0, 0] + 1} has no value of {name!r}.")
        rates, jacobians = evaluate_rates(self.function, self.scaling, points, with_jacobians=True)
        assert jacobians is not None
        warnings = self._collect_range_warnings(points) if len(points) else []
        return Prediction(
            dict(zip(states, rates.T, strict=True)),
            [Diagnostic("outside_range", text, text) for text in warnings],
            {
                state: dict(zip(self.scaling.variables, matrix, strict=True))
                for state, matrix in zip(states, jacobians.transpose(1, 2, 0), strict=True)
            },
        )

    def replay_trajectories(
        self,
        frame: pd.DataFrame,
        split: SplitSpec | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Replay]:
        """Simulate `limit` trajectories after the first `offset`, each from its estimated start."""
        parsed, sample_split = self._read_trajectories(frame, split)
        pairs = list(zip(parsed.labels, parsed.data.slices, strict=True))[offset:][:limit]
        population, measured = self.population, parsed.data
        is_individual = bool(population or self.task.build_bolus_factors())
        replays: list[Replay] = []
        # Trajectories with the same constants are estimated together, which is faster.
        for batch in batched(pairs, 1 if is_individual else max(len(pairs), 1)):
            (label, span), *_ = batch
            series = population and population.find_subject(label, measured.values[span])
            replays += self._replayer.replay_trajectories(
                parsed, sample_split, batch, self._build_subject({}, series), series
            )
        return replays

    def describe_structure(self) -> ModelStructure:
        scalings, network = self.scaling.column_scalings, self.function.network
        return ModelStructure(
            get_networks(network) if network else [],
            [Port.from_scaling(name, name, scalings[name]) for name in self.task.network_inputs],
            [Port.from_rate(name, self.scaling) for name in self.task.network_outputs],
        )

    def compute_network_inputs(self, frame: pd.DataFrame) -> Tensor:
        """Return the scaled `task.network_inputs` along a table's trajectories."""
        parsed, sample_split = self._read_trajectories(frame, None)
        data = (
            parsed.data.select_samples(~sample_split.test)
            .apply_scaling(self.scaling)
            .subsample(MAX_ATTRIBUTION_SAMPLES)
        )
        points = np.hstack(
            [
                estimate_states(self.function, data, self.noise, self.mean_initial_state),
                data.exogenous_inputs,
            ]
        )
        return self.function.layout.gather_inputs(
            torch.from_numpy(points).to(self.function.weights)
        )

    def to_state(self) -> State:
        state = write_ode_state(self.scaling, self.noise, self.mean_initial_state, self.split)
        return state | write_posterior(self.posterior, self.population, self.scaling.variables)

    @classmethod
    def from_state(cls, card: ModelCard, function: Function, state: State) -> Self:
        if not isinstance(function, VectorField):
            raise ValueError(f"expected a VectorField, got {type(function).__name__}.")
        parts = read_ode_state(state)
        sizes = function.network_weight_count, parts[0].variables, function.output_count
        model = cls(card, function, *parts, *read_posterior(state, *sizes))
        if model.posterior and not set(model.posterior.constant_names) >= set(
            model.constant_values
        ):
            raise ValueError("its posterior does not match its constants.")
        effects = model.population.effects if model.population else ()
        if tuple(effect.name for effect in effects) != model.task.per_series:
            raise ValueError("its population does not match its task's per_series.")
        return model

    def _read_trajectories(
        self, frame: pd.DataFrame, split: SplitSpec | None
    ) -> tuple[ParsedTrajectories, SampleSplit]:
        split = split or self.split
        marks = split.test.column if isinstance(split.test, Marked) else None
        if {marks, split.group} - {None, *frame.columns}:
            split = SplitSpec(validation=0)
        return read_and_split(frame, self.task, split)

    @cached_property
    def _request_parser(self) -> RequestParser:
        return RequestParser(
            self.task, self.scaling.variables, self.scaling.invert_values(self.mean_initial_state)
        )

    @cached_property
    def _simulator(self) -> Simulator:
        estimator = HistoryEstimator(
            self.scaling, self.noise, self.mean_initial_state, self.posterior, bool(self.population)
        )
        return Simulator(
            self._request_parser,
            self.scaling,
            estimator,
            self.posterior,
            self.population,
            self._collect_range_warnings,
        )

    def _build_subject(self, replaced: Mapping[str, float], series: str | float | None) -> Subject:
        return Subject.from_request(
            self.task, self.function, self.constant_values, self.population, replaced, series
        )

    @property
    def _replayer(self) -> Replayer:
        return Replayer(self._request_parser, self.scaling, self.noise, self.mean_initial_state)

    @cached_property
    def _training_ranges(self) -> Array:
        """(2, variables). Hidden states have none."""
        known = {column.name: (column.minimum, column.maximum) for column in self.card.columns}
        return np.array([known.get(name, (None, None)) for name in self.scaling.variables], float).T

    def _collect_range_warnings(self, points: Array) -> list[str]:
        (low, high), minimums, maximums = (
            self._training_ranges,
            points.min(axis=0),
            points.max(axis=0),
        )
        margin = RANGE_MARGIN * (high - low) + 1e-6 * np.abs(high)
        outside = np.flatnonzero((minimums < low - margin) | (maximums > high + margin))
        extremes, warnings = np.where(maximums > high + margin, maximums, minimums), []
        for k in outside[:20]:
            extreme, minimum, maximum = format_distinct(extremes[k], low[k], high[k])
            warnings.append(
                f"{self.scaling.variables[k]!r} reaches {extreme}, outside its training range of "
                f"{minimum} to {maximum}."
            )
        return warnings + [f"So do {len(outside) - 20} more columns."] * (len(outside) > 20)
