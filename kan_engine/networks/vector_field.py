"""The vector field: known(u, p) + network(u), in scaled units."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.linalg import null_space
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels.ode import CompiledField
from kan_engine.kernels.plan import LAYER_DTYPE, Plan, create_plan
from kan_engine.kernels.tape import compile_tape
from kan_engine.networks.edited_network import EditedLayer
from kan_engine.networks.function import Function
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.network import Network
from kan_engine.nn.derivatives import Linearization, Pullback
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.network import DenseSpec

_EMPTY_PLAN = Plan(np.zeros(0, LAYER_DTYPE), np.zeros(0), np.zeros(0), np.zeros((1, 1)), *(0,) * 6)
_EMPTY_TAPE = compile_tape([], [])


class FieldLayout(NamedTuple):
    """The network's input and output indices. A field has one copy for each grid point."""

    variable_count: int
    state_count: int
    input_indices: Array
    """(copies, the network's inputs): the variable that each one is."""
    output_indices: Array
    """(copies, the network's outputs): the state whose rate each one adds to."""
    output_projection: Array | None = None
    """(outputs, outputs): the network adds `outputs @ output_projection` to the rates."""

    @classmethod
    def from_task(cls, task: OdeTask) -> "FieldLayout":
        index = {name: position for position, name in enumerate(task.variables)}
        input_indices = [[index[name] for name in task.network_inputs]]
        output_indices = [[index[name] for name in task.network_outputs]]
        if task.field:
            boundary_width = int(task.field.boundary == "fixed")
            output_indices = [
                [point] for point in range(boundary_width, len(task.states) - boundary_width)
            ]
            input_indices = [[*point, *input_indices[0][1:]] for point in output_indices]
        arrays = np.array(input_indices, np.int64), np.array(output_indices, np.int64)
        return cls(len(index), len(task.all_states), *arrays)

    def with_conservation(self, matrix: Sequence[Sequence[float]], rate_scales: Array) -> Self:
        """Project the network's outputs onto the rates that keep `matrix @ states` constant.

        Args:
            matrix: (conserved quantities, states), in the user's units.
            rate_scales: The factor from each state's scaled rate to the user's units.
        """
        if not matrix or not self.output_indices.size:
            return self
        constraints = (np.array(matrix) * rate_scales)[:, self.output_indices[0]]
        norms = np.linalg.norm(constraints, axis=1, keepdims=True)
        basis = null_space(constraints / np.where(norms > 0, norms, 1.0))
        return self._replace(output_projection=basis @ basis.T)

    def gather_inputs(self, x: Tensor) -> Tensor:
        """Return the network's inputs, (rows x copies, inputs), at points (rows, variables)."""
        return x[:, self.input_indices].flatten(0, 1)


class VectorField(Function):
    """Maps (rows, variables) to the states' rates. Either part may be absent.

    Its weights are the network's, then the known part's. The network may be any `Function`.
    """

    _input_indices: Tensor
    _output_indices: Tensor
    _output_projection: Tensor | None

    def __init__(
        self, layout: FieldLayout, network: Function | None, known_rates: KnownRates | None
    ) -> None:
        parts = [part.weights.detach() for part in (network, known_rates) if part is not None]
        weights = torch.cat([part.to(parts[0]) for part in parts])
        super().__init__(layout.variable_count, layout.state_count, weights)
        self.layout = layout
        self._network = network
        self._known_rates = known_rates
        self.network_weight_count = 0 if network is None else len(network.weights)
        """How many of the weights are the network's."""
        self._is_network_only = (
            known_rates is None
            and layout.output_projection is None
            and np.array_equal(layout.input_indices, [range(self.input_count)])
            and np.array_equal(layout.output_indices, [range(self.output_count)])
        )
        self._check_shapes()
        # Indexing by an array would copy it to the device at every call.
        for name, indices in (
            ("_input_indices", layout.input_indices),
            ("_output_indices", layout.output_indices),
        ):
            tensor = torch.tensor(indices, device=weights.device)
            self.register_buffer(name, tensor, persistent=False)
        projection = layout.output_projection
        self.register_buffer(
            "_output_projection",
            None if projection is None else weights.new_tensor(projection),
            persistent=False,
        )

    @property
    def network(self) -> Function | None:
        return self._network and self._network.with_weights(
            self.weights[: self.network_weight_count]
        )

    @property
    def known_rates(self) -> KnownRates | None:
        return self._known_rates and self._known_rates.with_weights(
            self.weights[self.network_weight_count :]
        )

    @property
    def stage_cost(self) -> int:
        """About how many multiplications carry the sensitivities through one stage."""
        return (len(self.weights) + 10) * self.output_count**2

    @property
    def capturable(self) -> bool:
        return not self.weights.is_cpu and (self._network is None or self._network.capturable)

    def with_network(self, network: Function) -> "VectorField":
        return VectorField(self.layout, network, self.known_rates)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._compute_rates(x, weights, "forward")

    @torch.no_grad()
    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._compute_rates(x, weights, "evaluate")

    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
        if self._network and self._is_network_only:
            return self._network.differentiate(x, weights)
        if x.is_cpu or self._network is None:
            return super().differentiate(x, weights)
        # Autograd through `forward` would bypass the network's fused kernels.
        learned, network_pullback = self._network.differentiate(
            self._gather_inputs(x), weights[: self.network_weight_count]
        )
        known, known_pullback = x.new_zeros(len(x), self.output_count), None
        if self._known_rates:
            known, known_pullback = self._known_rates.differentiate(
                x, weights[self.network_weight_count :]
            )

        def pull_back(rate_gradient: Tensor) -> tuple[Tensor, Tensor]:
            network_gradient = rate_gradient.index_select(
                1, self._output_indices.flatten()
            ).reshape_as(learned)
            if self._output_projection is not None:
                network_gradient = network_gradient @ self._output_projection.T
            weight_jacobian, network_input_gradient = network_pullback(network_gradient)
            constant_gradient, input_jacobian = (
                known_pullback(rate_gradient)
                if known_pullback
                else (weights[:0], torch.zeros_like(x))
            )
            input_jacobian = input_jacobian.index_add(
                1, self._input_indices.flatten(), network_input_gradient.reshape(len(x), -1)
            )
            return torch.cat([weight_jacobian, constant_gradient]), input_jacobian

        return self._add_network_rates(known, learned), pull_back

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        if self._network and self._is_network_only:
            return self._network.linearize(x, weights)
        values = x.new_zeros(len(x), self.output_count)
        weight_jacobian = x.new_zeros(len(weights), self.output_count, len(x))
        input_jacobian = x.new_zeros(self.input_count, self.output_count, len(x))
        if self._known_rates:
            known = self._known_rates.linearize(x, weights[self.network_weight_count :])
            values[:], weight_jacobian[self.network_weight_count :], input_jacobian[:] = known
        if self._network:
            input_indices, output_indices = self._input_indices, self._output_indices
            learned = self._network.linearize(
                self._gather_inputs(x), weights[: self.network_weight_count]
            )
            if (projection := self._output_projection) is not None:
                jacobians = (projection.T.to(part) @ part for part in learned[1:])
                learned = Linearization(learned.values @ projection.to(x), *jacobians)
            # Each derivative becomes (copies, its first axis, the network's outputs, rows).
            network_weight_jacobian, network_input_jacobian = (
                part.unflatten(2, (len(x), len(input_indices))).permute(3, 0, 1, 2)
                for part in learned[1:]
            )
            values[:, output_indices.flatten()] += learned.values.reshape(len(x), -1)
            weight_jacobian[: self.network_weight_count, output_indices] = (
                network_weight_jacobian.transpose(0, 1)
            )
            input_jacobian[input_indices[:, :, None], output_indices[:, None]] += (
                network_input_jacobian
            )
        return Linearization(values, weight_jacobian, input_jacobian)

    def compile_field(self, weights: Tensor | None = None) -> CompiledField | None:
        """What the compiled loops need, or None if they cannot run this field."""
        if self._plan is None or not self.weights.is_cpu:
            return None
        weights, network = self.weights if weights is None else weights, self._network
        numbers = as_array(
            network.backend.to_plan_weights(weights) if isinstance(network, Network) else weights
        )
        if network and (projection := self.layout.output_projection) is not None:
            # The plan ends with a dense layer, whose last row of weights is the biases.
            dense_weights = np.append(projection, np.zeros(len(projection)))
            offset = self._plan.weight_count - len(dense_weights)
            numbers = np.concatenate([numbers[:offset], dense_weights, numbers[offset:]])
        tape = self._known_rates.tape if self._known_rates else _EMPTY_TAPE
        input_indices, output_indices = (
            indices[: None if self._network else 0]
            for indices in (self.layout.input_indices, self.layout.output_indices)
        )
        return CompiledField(self._plan, tape, numbers, input_indices, output_indices)

    @cached_property
    def _plan(self) -> Plan | None:
        if (network := self._network) is None:
            return _EMPTY_PLAN
        if not isinstance(network, Network):
            return None
        if network.backend.plan is None or self.layout.output_projection is None:
            return network.backend.plan
        layers = [
            layer.base_layer if isinstance(layer, EditedLayer) else layer
            for layer in network.layers
        ]
        width = network.output_count
        return create_plan([*layers, DenseLayer(network.spec, DenseSpec(width=width), width)])

    def _compute_rates(self, x: Tensor, weights: Tensor | None, method: str) -> Tensor:
        weights = self.weights if weights is None else weights
        if self._is_network_only:
            return getattr(self._network, method)(x, weights)
        rates = x.new_zeros(len(x), self.output_count)
        if self._known_rates:
            rates = getattr(self._known_rates, method)(x, weights[self.network_weight_count :])
        if self._network:
            learned = getattr(self._network, method)(
                self._gather_inputs(x), weights[: self.network_weight_count]
            )
            rates = self._add_network_rates(rates, learned)
        return rates

    def _gather_inputs(self, x: Tensor) -> Tensor:
        return x[:, self._input_indices].flatten(0, 1)

    def _add_network_rates(self, rates: Tensor, learned: Tensor) -> Tensor:
        if self._output_projection is not None:
            learned = learned @ self._output_projection.to(learned)
        states = self._output_indices.flatten()
        return rates.index_add(1, states, learned.reshape(len(rates), len(states)))

    def _check_shapes(self) -> None:
        # The compiled loops check no bounds.
        input_indices, output_indices, projection = self.layout[2:]
        network, known = self._network, self._known_rates
        is_valid = input_indices.ndim == output_indices.ndim == 2 and len(input_indices) == len(
            output_indices
        )
        for indices, count in (
            (input_indices, self.input_count),
            (output_indices, self.output_count),
        ):
            is_valid = is_valid and bool(((indices >= 0) & (indices < count)).all())
        if projection is not None and is_valid:
            is_valid = projection.shape == (output_indices.shape[1],) * 2
        if network and is_valid:
            is_valid = (network.input_count, network.output_count) == (
                input_indices.shape[1],
                output_indices.shape[1],
            )
        if known and is_valid:
            is_valid = (known.input_count, known.output_count) == (
                self.input_count,
                self.output_count,
            )
        if not is_valid:
            raise ValueError(
                f"input_indices {input_indices.shape}, output_indices {output_indices.shape}, "
                f"output_projection, network and known_rates must match {self.input_count} "
                f"variables and {self.output_count} states."
            )
