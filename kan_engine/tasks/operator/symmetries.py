"""Find the symmetries of an operator from held-out samples, and augment the data with them.

A candidate moves the grid onto itself and may change signs. It is accepted if a model that was
trained without it predicts transformed held-out samples as well as the original ones.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.tasks.operator.problem import BranchProblem, Examples

MAX_ERROR_RATIO = 1.6
"""Of squared errors with and without the transform, as a geometric mean over the samples."""
MAX_UNEXPLAINED_FRACTION = 0.25
"""A model with a larger held-out error cannot tell a symmetry from any other transform."""
MAX_EXAMPLES = 40_000
MAX_TRANSFORMED_VALUES = 10**8
GRID_TOLERANCE = 1e-4
MIN_PERIODIC_POINTS = 8
SIGNS = ((1, 1), (-1, -1), (1, -1), (-1, 1))


class Symmetry(NamedTuple):
    """The generator of a cyclic group."""

    name: str
    order: int
    permutations: Sequence[IndexArray]
    """Of each input function's sensors, and then of the targets' points."""
    function_sign: int = 1
    target_sign: int = 1


def find_symmetries(problem: BranchProblem, operator: DeepOperator) -> list[Symmetry]:
    dataset, samples = problem.dataset, problem.dataset.split.validation
    value_count = len(dataset.points) * len(dataset.task.targets)
    is_complete = problem.projector is not None and len(problem.projector) == value_count
    if not (is_complete and dataset.sensors and len(samples)):
        return []

    def measure_errors(examples: Examples) -> FloatArray:
        return np.square(problem.compute_residuals(operator, examples)).sum(axis=1) + 1e-300

    original = problem.examples.take(samples)
    errors = measure_errors(original)
    if errors.mean() > MAX_UNEXPLAINED_FRACTION * original.projections.var(axis=0).sum():
        return []

    def is_symmetry(candidate: Symmetry) -> bool:
        powers = {1, max(1, candidate.order // 3), max(1, candidate.order // 2)}
        transformed = (_transform_samples(problem, samples, [(candidate, n)]) for n in powers)
        ratios = (np.log(measure_errors(each) / errors).mean() for each in transformed)
        return all(ratio < math.log(MAX_ERROR_RATIO) for ratio in ratios)

    accepted = (next(filter(is_symmetry, family), None) for family in _iter_families(problem))
    return [symmetry for symmetry in accepted if symmetry]


def augment_samples(
    problem: BranchProblem, samples: IndexArray, symmetries: Sequence[Symmetry], seed: int
) -> Examples:
    """Return the samples with their images under all, or a random part, of the group."""
    if not symmetries:
        return problem.examples.take(samples)
    value_count = len(problem.encoding.mean) + problem.dataset.patterns[0].values.shape[1]
    example_count = min(MAX_EXAMPLES, MAX_TRANSFORMED_VALUES // value_count)
    orders = [symmetry.order for symmetry in symmetries]
    other_count = min(math.prod(orders), max(2, example_count // len(samples))) - 1
    others = 1 + np.random.default_rng(seed).choice(math.prod(orders) - 1, other_count, False)
    parts = [
        _transform_samples(problem, samples, [*zip(symmetries, map(int, powers), strict=True)])
        for powers in np.transpose(np.unravel_index([0, *others], orders))
    ]
    return Examples._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


def _transform_samples(
    problem: BranchProblem, samples: IndexArray, powers: Sequence[tuple[Symmetry, int]]
) -> Examples:
    dataset = problem.dataset
    permutations = [np.arange(len(each)) for each in powers[0][0].permutations]
    function_sign = target_sign = 1
    for symmetry, power in powers:
        for _ in range(power):
            permutations = [a[b] for a, b in zip(permutations, symmetry.permutations, strict=True)]
        function_sign *= symmetry.function_sign**power
        target_sign *= symmetry.target_sign**power
    readings = {name: values[samples] for name, values in dataset.readings.items()}
    for name, permutation in zip(dataset.task.functions, permutations, strict=False):
        readings[name] = function_sign * readings[name][:, permutation]
    scalings = [dataset.scalings[name] for name in dataset.task.targets]
    offsets = np.array([scaling.shift / scaling.scale for scaling in scalings])
    targets = dataset.patterns[0].values[samples].reshape(len(samples), -1, len(offsets))
    targets = target_sign * (targets[:, permutations[-1]] + offsets) - offsets
    assert problem.projector is not None
    return problem.examples.take(samples)._replace(
        features=problem.encoding.encode_readings(readings),
        projections=targets.reshape(len(samples), -1) @ problem.projector,
    )


def _iter_families(problem: BranchProblem) -> Iterator[list[Symmetry]]:
    """Yield lists of alternative candidates, of which at most one is used."""
    task, points = problem.dataset.task, problem.dataset.points
    is_signed = all(problem.encoding.scalings[name].is_linear for name in task.functions)
    signs = [pair for pair in SIGNS if is_signed or pair[0] == 1]
    point_sets = [(each.axes, each.points) for each in problem.dataset.sensors]
    point_sets.append((tuple(range(points.shape[1])), points))

    def list_candidates(
        name: str, order: int, images: Sequence[FloatArray], signs: Sequence[tuple[int, int]]
    ) -> list[Symmetry]:
        matches = [
            KDTree(own).query(image) for (_, own), image in zip(point_sets, images, strict=True)
        ]
        if max(np.max(distances) for distances, _ in matches) > GRID_TOLERANCE:
            return []
        permutations = [np.asarray(indices) for _, indices in matches]
        return [Symmetry(name + _describe_signs(*s), order, permutations, *s) for s in signs]

    def map_axis(axis: int, scale: float, shift: float, period: float) -> list[FloatArray]:
        def wrap(x: FloatArray) -> FloatArray:
            return (x + 1 + GRID_TOLERANCE) % period - 1 - GRID_TOLERANCE

        return [
            np.where(np.equal(axes, axis), wrap(scale * x + shift), x) for axes, x in point_sets
        ]

    for axis, name in enumerate(task.coordinates):
        count = len(np.unique(points[:, axis]))
        spacing = 2 / max(count - 1, 1)
        # A periodic grid either omits its end point or repeats the first point there.
        yield [
            candidate
            for order in ((count, count - 1) if count >= MIN_PERIODIC_POINTS else ())
            for candidate in list_candidates(
                f"translation in {name}",
                order,
                map_axis(axis, 1, spacing, order * spacing),
                SIGNS[:1],
            )
        ]
        yield list_candidates(f"reflection in {name}", 2, map_axis(axis, -1, 0, 3), signs)
    if all(len(axes) == 2 for axes, _ in point_sets):
        name = f"exchange of {' and '.join(task.coordinates)}"
        yield list_candidates(name, 2, [x[:, ::-1] for _, x in point_sets], signs)
    negations = [pair for pair in signs if pair[0] < 0]
    yield list_candidates("identity", 2, [x for _, x in point_sets], negations)


def _describe_signs(function_sign: int, target_sign: int) -> str:
    names = [
        name for name, sign in (("functions", function_sign), ("targets", target_sign)) if sign < 0
    ]
    return f", with the {' and '.join(names)} negated" if names else ""
