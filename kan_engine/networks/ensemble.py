"""A weighted mean of networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LocalCorrection
from kan_engine.networks.network import Network


class Ensemble(Function):
    """`weights` concatenates the members' weights. `member_weights` are fixed and sum to 1."""

    def __init__(self, members: Sequence[Network], member_weights: Sequence[float]) -> None:
        input_count, output_count = members[0].input_count, members[0].output_count
        if len(member_weights) != len(members) or any(
            (member.input_count, member.output_count) != (input_count, output_count)
            for member in members
        ):
            shapes = [(member.input_count, member.output_count) for member in members]
            raise ValueError(
                "members must have equal (inputs, outputs) and one member weight each, "
                f"got {shapes} and {len(member_weights)} member weights."
            )
        super().__init__(
            input_count, output_count, torch.cat([member.weights.detach() for member in members])
        )
        self.networks = nn.ModuleList(members)
        self.member_weights = tuple(member_weights)
        self._weight_counts = [len(member.weights) for member in members]
        self._members = tuple(members)

    @property
    def members(self) -> list[Network]:
        return [member.with_weights(part) for member, part in self._split_weights(None)]

    @property
    def chunk_rows(self) -> int:
        return min(member.chunk_rows for member in self._members)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._average_outputs(
            [member(x, part) for member, part in self._split_weights(weights)]
        )

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._average_outputs(
            [member.evaluate(x, part) for member, part in self._split_weights(weights)]
        )

    def _average_outputs(self, outputs: list[Tensor]) -> Tensor:
        return torch.stack(outputs, dim=-1) @ outputs[0].new_tensor(self.member_weights)

    def _split_weights(self, weights: Tensor | None) -> list[tuple[Network, Tensor]]:
        parts = (self.weights if weights is None else weights).split_with_sizes(self._weight_counts)
        return list(zip(self._members, parts, strict=True))


def get_base_function(function: Function) -> Function:
    """Return the function without any local correction."""
    return function.base if isinstance(function, LocalCorrection) else function


def get_networks(function: Function) -> list[Network]:
    """Return an ensemble's members, a single network in a list, or no network for a formula."""
    function = get_base_function(function)
    if isinstance(function, Ensemble):
        return function.members
    return [function] if isinstance(function, Network) else []
