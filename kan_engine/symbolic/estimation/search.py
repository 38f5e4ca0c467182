"""A global search for constants: many screened starts, refined by successive halving."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.spec.expression import Call, collect_constants, iter_nodes
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.estimation.solver import (
    GAUSS_NEWTON_DAMPING,
    Candidates,
    minimize_costs,
    project_starts,
)
from kan_engine.symbolic.estimation.starts import (
    PERIODIC_FUNCTIONS,
    flatten_operands,
    sample_starts,
)
from kan_engine.symbolic.estimation.symmetries import apply_symmetries


@dataclass(frozen=True)
class ConstantSearchConfig:
    """The effort of one round of the search."""

    starts_per_constant: int = 200
    """For each nonlinear constant and each weighting."""
    periodic_start_factor: int = 3
    """A frequency has a local minimum for every cycle in the data."""
    max_jacobian_entries: int = 8_000_000
    """Over all starts that are screened at once."""
    screening_rows: int = 200
    screening_rows_per_constant: int = 10
    min_sweep_terms: int = 3
    """From this many nonlinear terms, a random start is rarely right in all of them."""
    sweep_count: int = 2
    sweep_starts: int = 100
    stages: tuple[tuple[int, int], ...] = ((20, 8), (4, 30))
    """How many of the best starts are refined, and by how many steps."""
    screening_tolerance: float = 1e-7
    tie_tolerance: float = 1e-5
    """Costs within this fraction of each other are equivalent."""
    exact_cost_fraction: float = 1e-24
    """A cost below this fraction of the targets' weighted sum of squares is rounding error."""
    max_final_steps: int = 300
    final_tolerance: float = 1e-13


DEFAULT_SEARCH_CONFIG = ConstantSearchConfig()


class ConstantSearch:
    """Finds the weighted least-squares optimum. Call its methods with NumPy's warnings off."""

    def __init__(
        self,
        problem: ConstantProblem,
        guesses: Mapping[str, float],
        rng: np.random.Generator,
        config: ConstantSearchConfig = DEFAULT_SEARCH_CONFIG,
    ) -> None:
        self.problem, self._rng, self._config = problem, rng, config
        self._guesses = {name: guesses[name] for name in problem.names if name in guesses}
        nodes = (node for tree in problem.expressions for node in iter_nodes(tree))
        terms = (t for tree in problem.expressions for t, _ in flatten_operands(tree, "+", "-"))
        masks = np.array([np.isin(problem.names, [*collect_constants([term])]) for term in terms])
        self._term_masks = masks[(masks & ~problem.is_linear).any(axis=1)]
        """The constants of each nonlinear term of the expressions."""
        self._is_periodic = any(
            isinstance(node, Call) and node.function in PERIODIC_FUNCTIONS for node in nodes
        )

    def run_round(self, weightings: Array, incumbent: Array | None = None) -> Candidates:
        """Return the best constants found under each of `weightings` (weightings, cells).

        Args:
            incumbent: The best constants so far. Half of the starts keep some of its values.
        """
        config, group_count = self._config, len(weightings)
        if self.problem.is_linear.all():
            zeros = np.zeros((group_count, len(self.problem.names)))
            return project_starts(self.problem, zeros, weightings)
        subset, cell_mask = self.problem.select_rows(self._draw_screening_rows())
        starts = self._draw_starts(subset, group_count, incumbent)
        # Start 0 has the incumbent's or the guessed values. It is never eliminated, and wins ties.
        has_priority = incumbent is not None or bool(self._guesses)
        weights = weightings[:, cell_mask]
        if len(self._term_masks) >= config.min_sweep_terms:
            starts[int(incumbent is not None)] = self._sweep_terms(subset, starts[0], weights[0])
        candidates = project_starts(
            subset, np.tile(starts, (group_count, 1)), weights.repeat(len(starts), axis=0)
        )
        for count, steps in config.stages:
            costs = candidates.costs.reshape(group_count, -1).copy()
            costs[:, : int(has_priority)] = -np.inf
            order = np.argsort(costs, axis=1, kind="stable")[:, :count]
            indices = (order + costs.shape[1] * np.arange(group_count)[:, None]).ravel()
            candidates = minimize_costs(
                subset,
                candidates.constants[indices],
                weights.repeat(order.shape[1], axis=0),
                steps,
                config.screening_tolerance,
            )
        groups = np.split(candidates.constants, group_count)
        best = [
            self._select_best(group, group_weights, has_priority)
            for group, group_weights in zip(groups, weightings, strict=True)
        ]
        return project_starts(self.problem, np.array(best), weightings)

    def refine_constants(
        self, constants: Array, weights: Array, is_final: bool = True
    ) -> Candidates:
        """Return a batch of one: the local optimum on all rows, to full precision if `is_final`."""
        problem, config = self.problem, self._config
        widths = np.minimum(np.abs(problem.lower_bounds), np.abs(problem.upper_bounds))
        # Clipping the linear solution finds the right active bounds only most of the time.
        has_bounded_linear = np.isfinite(widths[problem.is_linear]).any()
        result = Candidates(constants[None], np.full(1, np.inf), np.zeros(1, dtype=bool))
        for use_projection in (True, False) if has_bounded_linear else (True,):
            result = minimize_costs(
                problem,
                result.constants,
                weights[None],
                config.max_final_steps if is_final else config.stages[0][1],
                config.final_tolerance if is_final else config.tie_tolerance,
                initial_damping=GAUSS_NEWTON_DAMPING,
                use_projection=use_projection,
            )
        return result

    def get_guessed_start(self) -> Array | None:
        """Return the guesses as a start, or None unless every nonlinear constant has one."""
        names, is_guessed = self.problem.names, np.isin(self.problem.names, [*self._guesses])
        if not self._guesses or not (is_guessed | self.problem.is_linear).all():
            return None
        return np.array([self._guesses.get(name, 0.0) for name in names])

    def compute_tie_limit(self, cost: float, weights: Array) -> float:
        """Return the highest cost that is equivalent to `cost`."""
        rounding = self._config.exact_cost_fraction * np.sum((self.problem.observed * weights) ** 2)
        return float(cost * (1 + self._config.tie_tolerance) + rounding)

    def normalize_constants(self, constants: Array, weights: Array) -> Array:
        """Return the conventional one of the equivalent solutions. Guessed constants stay."""
        if self.problem.is_linear.all():
            return constants
        cost = project_starts(self.problem, constants[None], weights[None]).costs[0]
        max_cost = self.compute_tie_limit(cost, weights)
        is_held = np.isin(self.problem.names, [*self._guesses])
        return apply_symmetries(self.problem, constants, weights, max_cost, is_held)

    def _draw_screening_rows(self) -> IndexArray:
        """Return a random sample of rows, with some of each target's and the extreme ones."""
        config, targets = self._config, self.problem.targets
        count = max(
            config.screening_rows, config.screening_rows_per_constant * len(self.problem.names)
        ) // len(targets)
        selected = []
        for values in targets:
            rows = np.flatnonzero(~np.isnan(values))
            if len(rows) > max(count, 2):
                deviations = np.abs(values[rows] - np.median(values[rows]))
                odds = 1 + np.nan_to_num(deviations / deviations.mean())
                rows = self._rng.choice(rows, max(count, 2), replace=False, p=odds / odds.sum())
            selected.append(rows)
        return np.unique(np.concatenate(selected))

    def _draw_starts(
        self, subset: ConstantProblem, group_count: int, incumbent: Array | None
    ) -> Array:
        config = self._config
        count = config.starts_per_constant * int((~subset.is_linear).sum())
        count *= config.periodic_start_factor if self._is_periodic else 1
        entries = group_count * subset.targets.size * (len(subset.names) + len(subset.variables))
        count = max(min(count, config.max_jacobian_entries // entries), config.stages[-1][0])
        starts = sample_starts(subset, {}, count, self._rng)
        if self._guesses:
            starts[::4] = sample_starts(subset, self._guesses, len(starts[::4]), self._rng)
        if incumbent is not None:
            is_redrawn = self._draw_mutation_masks(len(starts[1::2]))
            starts[1::2] = np.where(is_redrawn, starts[1::2], incumbent)
            starts[0] = incumbent
        return starts

    def _sweep_terms(self, subset: ConstantProblem, start: Array, weights: Array) -> Array:
        """Improve `start` by block coordinate search: redraw one term at a time, keep the best."""
        config = self._config
        entries = len(self._term_masks) * subset.targets.size * len(subset.names)
        count = max(min(config.sweep_starts, config.max_jacobian_entries // entries), 2)
        for _ in range(config.sweep_count):
            draws = sample_starts(subset, self._guesses, count, self._rng)
            for mask in self._term_masks:
                trials = np.vstack([start, np.where(mask, draws, start)])
                found = project_starts(subset, trials, np.tile(weights, (len(trials), 1)))
                start = trials[found.costs.argmin()]
        return start

    def _draw_mutation_masks(self, count: int) -> Array:
        """Select the constants to redraw: those of one term, such as a peak, or a random half."""
        term_masks = self._rng.choice(self._term_masks, count)
        random_masks = self._rng.random(term_masks.shape) < 0.5
        return np.where(self._rng.random((count, 1)) < 0.5, term_masks, random_masks)

    def _select_best(self, finalists: Array, weights: Array, has_priority: bool) -> Array:
        """Return the finalist with the lowest cost on all rows.

        Ties go to the smoothest curve, which is no alias, and then to the fewest negative signs.
        """
        problem = self.problem
        costs = np.array(
            [project_starts(problem, each[None], weights[None]).costs[0] for each in finalists]
        )
        tied = np.flatnonzero(costs <= self.compute_tie_limit(costs.min(), weights))
        if has_priority and 0 in tied:
            return finalists[0]
        if self._is_periodic and len(tied) > 1:
            slopes = np.abs(problem.compute_input_slopes(finalists[tied])).sum(axis=(1, 2))
            tied = tied[slopes <= 1.01 * slopes.min()]
        return finalists[tied[(finalists[tied] < 0).sum(axis=1).argmin()]]
