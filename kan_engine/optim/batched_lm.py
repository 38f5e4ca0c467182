"""Levenberg-Marquardt on a GPU, for any number of networks at once.

The device takes several steps ahead for a whole batch. Each member's training loop then consumes
its own steps one by one, so stopping rules, reports and checkpoints are those of the CPU.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from itertools import batched
from typing import NamedTuple

from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.optim.batched_quadratic import get_chunk_rows
from kan_engine.optim.lm import INITIAL_DAMPING, LevenbergMarquardt
from kan_engine.optim.lm_program import MAX_STEPS, Iterate, LmProgram, Member
from kan_engine.optim.lockstep import run_batched
from kan_engine.optim.objective import Losses, PenalizedObjective
from kan_engine.optim.optimizer import StepResult
from kan_engine.optim.rows import RowObjective

MAX_BATCH_ENTRIES = 2**28
"""The entries of all members' Jacobians, normal equations and rows together."""
MAX_LOOKAHEAD_COST = 5e12
"""Multiplications between two checks for cancellation and the time limit."""
MAX_CACHED_PROGRAMS = 8

_programs: OrderedDict[Hashable, LmProgram] = OrderedDict()


class StepRequest(NamedTuple):
    """Up to `max_steps` steps of `optimizer` on `problem`, from `weights`."""

    optimizer: "BatchedLevenbergMarquardt"
    problem: PenalizedObjective
    weights: Tensor
    max_steps: int


class BatchedLevenbergMarquardt(LevenbergMarquardt):
    """Takes the same steps as its base class, which handles the problems that cannot be batched."""

    def __init__(self, damping: float = INITIAL_DAMPING) -> None:
        super().__init__(damping)
        self._max_steps = 0
        self._problem: PenalizedObjective | None = None
        self._iterates: deque[Iterate] = deque()
        """The current iterate, then the steps that the device has taken beyond it."""
        self._converges = False
        """Whether no step helps after the last of the iterates."""

    def begin_stage(self, steps: int) -> None:
        self._max_steps = steps

    def measure_losses(self, problem: PenalizedObjective, weights: Tensor) -> Losses:
        if not can_batch(problem):
            return super().measure_losses(problem, weights)
        if not self._is_at(problem, weights):
            prefetch_steps([StepRequest(self, problem, weights, self._max_steps)])
        return self._iterates[0].losses

    def advance_weights(
        self, problem: PenalizedObjective, weights: Tensor, total_loss: float, max_steps: int
    ) -> StepResult | None:
        if not can_batch(problem):
            return super().advance_weights(problem, weights, total_loss, max_steps)
        if not self._is_at(problem, weights) or (len(self._iterates) == 1 and not self._converges):
            prefetch_steps([StepRequest(self, problem, weights, max_steps)])
        if len(self._iterates) == 1:
            return None
        self._iterates.popleft()
        weights, losses, damping = self._iterates[0]
        self.state = {"damping": damping}
        return StepResult(weights, [losses.training], losses)

    def store_iterates(
        self, request: StepRequest, iterates: list[Iterate], converges: bool
    ) -> None:
        self._problem, self._converges = request.problem, converges
        self._iterates = deque([iterates[0]._replace(weights=request.weights), *iterates[1:]])

    def _is_at(self, problem: PenalizedObjective, weights: Tensor) -> bool:
        return self._problem == problem and self._iterates[0].weights.is_set_to(weights)


def can_batch(problem: PenalizedObjective) -> bool:
    objective, penalty = problem.objective, problem.penalty
    return (
        isinstance(objective, RowObjective)
        and isinstance(objective.function, Network)
        and objective.function.backend.batch is not None
        and (penalty is None or penalty.is_quadratic_form)
    )


def prefetch_steps(requests: Sequence[StepRequest]) -> None:
    """Take the first steps of these requests together, for their optimisers to hand out later."""
    if batchable := [request for request in requests if can_batch(request.problem)]:
        run_batched(_serve_requests, batchable)


def _serve_requests(requests: Sequence[StepRequest]) -> None:
    groups: dict[Hashable, list[tuple[StepRequest, Member]]] = {}
    for request in requests:
        member = _create_member(request)
        groups.setdefault(_get_signature(member), []).append((request, member))
    for signature, group in groups.items():
        for pairs in batched(group, _get_max_members(group[0][1])):
            members = [member for _, member in pairs]
            histories = _get_program(signature, members).run(members)
            for (request, member), iterates in zip(pairs, histories, strict=True):
                converges = len(iterates) <= member.max_steps
                request.optimizer.store_iterates(request, iterates, converges)


def _create_member(request: StepRequest) -> Member:
    (objective, penalty), weights = request.problem, request.weights.detach()
    assert isinstance(objective, RowObjective)
    smaller, larger = sorted((len(weights), objective.train.y.numel()))
    max_lookahead_steps = max(1, int(MAX_LOOKAHEAD_COST / (smaller * smaller * larger)))
    matrix = penalty.compute_half_hessian(weights) if penalty else None
    max_steps = max(0, min(request.max_steps, max_lookahead_steps, MAX_STEPS))
    return Member(objective, matrix, weights, request.optimizer.state["damping"], max_steps)


def _get_signature(member: Member) -> Hashable:
    """Members with equal signatures can share a program."""
    shapes = tuple(None if tensor is None else tensor.shape for tensor in member.data)
    objective, weights = member.objective, member.weights
    return member.network.spec, objective.signature, shapes, weights.dtype, weights.device


def _get_max_members(member: Member) -> int:
    weight_count, (row_count, output_count) = len(member.weights), member.objective.train.y.shape
    columns = get_chunk_rows(weight_count, row_count, output_count) * output_count
    data_size = sum(tensor.numel() for tensor in member.data if tensor is not None)
    entries = weight_count * (columns + 2 * min(weight_count, columns)) + data_size
    return max(1, MAX_BATCH_ENTRIES // entries)


def _get_program(signature: Hashable, members: Sequence[Member]) -> LmProgram:
    # Rounded up, so that a batch whose members finish one by one needs few graphs.
    count = len(members) if len(members) <= 4 else -(-len(members) // 8) * 8
    key = signature, min(count, _get_max_members(members[0]))
    program = _programs.pop(key, None) or LmProgram(members[0], key[1])
    _programs[key] = program
    while len(_programs) > MAX_CACHED_PROGRAMS:
        _programs.popitem(last=False)
    return program
