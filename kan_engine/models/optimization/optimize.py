"""Answer an optimisation request."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from kan_engine.arrays import Array
from kan_engine.models.optimization.calibration import MAX_ROOTS, InputLine
from kan_engine.models.optimization.search import Objective, find_minimum
from kan_engine.models.optimization.space import SearchSpace
from kan_engine.models.optimization.surrogate import Surrogate
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import format_names
from kan_engine.spec.optimization import DEFAULT_INTERVAL, Limit, OptimizationSpec, Optimum

MATCH_TOLERANCE = 1e-5
"""The largest mismatch that counts as a solution, as a fraction of an output's scale."""
MIN_SOLUTION_DISTANCE = 1e-3
"""In the unit cube. Closer solutions are the same one."""
MAX_ENUMERATED_CHOICES = 16
"""With one continuous input, up to this many combinations of choices are each solved."""


@np.errstate(all="ignore")
def optimize_inputs(model: Surrogate, request: OptimizationSpec) -> Optimum:
    warnings = [*_check_input_names(model, request)]
    space = SearchSpace(model.input_columns, request)
    objective = _build_objective(model, space, request)
    interval = request.interval or (DEFAULT_INTERVAL if model.has_intervals else None)
    point = find_minimum(objective)
    if not np.isfinite(objective.compute_costs(point[None])[0]):
        raise InputError(
            "invalid_optimization", 'The model has no finite prediction within the "bounds".'
        )
    solutions = _list_solutions(objective, point) if request.match else []
    point = solutions[0] if solutions else point
    prediction = model.predict_cells(space.to_cells(point[None]), interval)
    input_intervals = {}
    if request.match:
        warnings += _describe_solutions(objective, solutions)
        if interval and len(space.continuous) == 1:
            line = InputLine(objective, point, int(space.continuous[0]))
            input_intervals = _compute_input_interval(line, interval)
            warnings += [
                f"The interval of {name!r} reaches its bounds, so the data sets no limit there."
                for name, limits in input_intervals.items()
                if None in limits
            ]
    row = {name: values[0].item() for name, values in prediction.columns.items()}
    return Optimum(
        inputs=space.describe_point(point),
        prediction={
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        },
        interval=interval,
        input_intervals=input_intervals,
        alternatives=tuple(map(space.describe_point, solutions[1:])),
        at_bounds=tuple(
            space.columns[k].name for k in space.continuous.tolist() if point[k] in (0, 1)
        ),
        warnings=(*warnings, *prediction.warnings),
    )


def _check_input_names(model: Surrogate, request: OptimizationSpec) -> Iterator[str]:
    """Yield a warning for each of the task's inputs that is named, but that the model ignores."""
    names, task = [column.name for column in model.input_columns], model.card.task
    for name in (*request.bounds, *request.fixed, *request.choices):
        if name in names:
            continue
        if name not in task.columns or any(name == each.name for each in model.card.columns):
            raise InputError(
                "unknown_column", f"{name!r} is no input. The model reads {format_names(names)}."
            )
        yield f"The model does not read {name!r}, so its value has no effect."


def _build_objective(model: Surrogate, space: SearchSpace, request: OptimizationSpec) -> Objective:
    names = [*request.match] or [request.maximize or request.minimize or ""]
    if unknown := [name for name in names if name not in model.output_names]:
        raise InputError(
            "unknown_column",
            f"{unknown[0]!r} is none of the predicted numbers {format_names(model.output_names)}.",
        )
    outputs = np.array([model.output_names.index(name) for name in names])
    columns = {column.name: column for column in model.card.columns}
    ranges = {name: (each.maximum or 0) - (each.minimum or 0) for name, each in columns.items()}
    scales = np.array([ranges.get(name) or 1.0 for name in names])
    if not request.match:
        return Objective(model, space, outputs, -scales if request.maximize else scales)
    targets = np.array([*request.match.values()])
    # A target that is decades below the top of a positive range is matched to its own digits.
    is_positive = np.array([name in columns and (columns[name].minimum or 0) > 0 for name in names])
    scales = np.where(is_positive & (targets > 0), np.minimum(scales, targets), scales)
    return Objective(model, space, outputs, scales, targets)


def _list_solutions(objective: Objective, best_point: Array) -> list[Array]:
    """Return distinct points that match: all that a scan finds if one input is continuous."""
    space, points = objective.space, best_point[None]
    if len(space.continuous) == 1:
        index = int(space.continuous[0])
        lines = [InputLine(objective, each, index) for each in _list_variants(space, best_point)]
        points = np.vstack([*(line.find_crossings() for line in lines), points])
    solutions: list[Array] = []
    for point in points[objective.compute_costs(points) <= MATCH_TOLERANCE**2]:
        if all(_is_distinct(space, point, other) for other in solutions):
            solutions.append(point)
    return solutions[:MAX_ROOTS]


def _list_variants(space: SearchSpace, point: Array) -> Array:
    """Return `point` with each combination of choices, or alone if there are too many."""
    levels = [space.list_levels(index, 0) for index in space.discrete]
    if not levels or math.prod(map(len, levels)) > MAX_ENUMERATED_CHOICES:
        return point[None]
    combinations = np.reshape(np.meshgrid(*levels, indexing="ij"), (len(levels), -1)).T
    points = np.tile(point, (len(combinations), 1))
    points[:, space.discrete] = combinations
    return points


def _is_distinct(space: SearchSpace, first: Array, second: Array) -> bool:
    cells = space.to_cells(np.array([first, second]))[:, space.discrete]
    distance = np.abs(first - second)[space.continuous].max(initial=0)
    return bool(distance > MIN_SOLUTION_DISTANCE or (cells[0] != cells[1]).any())


def _describe_solutions(objective: Objective, solutions: Sequence[Array]) -> Iterator[str]:
    space = objective.space
    if not solutions:
        yield "No inputs within the bounds give the values to match. These come closest."
    elif len(solutions) > 1:
        yield (
            f'At least {len(solutions)} solutions match: see "alternatives". Select one with '
            '"bounds" or "fixed".'
        )
    elif len(space.continuous) > len(objective.outputs):
        free_names = format_names([space.columns[k].name for k in space.continuous.tolist()])
        yield (
            f"More inputs are free ({free_names}) than values are matched, so this is one of many "
            'solutions. Hold some with "fixed".'
        )


def _compute_input_interval(line: InputLine, coverage: float) -> dict[str, tuple[Limit, Limit]]:
    if (limits := line.find_limits(coverage)) is None:
        return {}
    space = line.objective.space
    name = space.columns[line.index].name
    lower, upper = (
        None if limit is None else space.describe_point(line.to_points(np.array([limit]))[0])[name]
        for limit in limits
    )
    return {name: (lower, upper)}
