"""The global search for constants: many starts, screened cheaply and then fitted by shooting."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice, product
from operator import attrgetter

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.integral_matching import IntegralMatcher
from kan_engine.dynamics.equations.least_squares import (
    Evaluation,
    ResidualModel,
    SolverSettings,
    StepCallback,
    evaluate_parameters,
    minimize_loss,
)
from kan_engine.dynamics.equations.magnitudes import sample_magnitudes
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.residual_tests import MIN_RESIDUAL_COUNT, has_serial_correlation
from kan_engine.spec.expression import collect_constants

SCREENING_SETTINGS = SolverSettings(
    tolerance=1e-2, loss_tolerance=0.0, max_iterations=0, steps_per_sample=3, base_steps=300
)
FITTING_SETTINGS = SolverSettings(
    tolerance=1e-5, loss_tolerance=1e-3, max_iterations=40, steps_per_sample=15, base_steps=1500
)


@dataclass(frozen=True)
class MultistartConfig:
    """The search's effort and thresholds. Losses are means of `ResidualModel.for_search`."""

    screening: SolverSettings = SCREENING_SETTINGS
    fitting: SolverSettings = FITTING_SETTINGS
    spreads: tuple[float, ...] = (1.0, 1.5, 2.5, 1.0, 2.5, 4.0, 1.0, 1.5)
    """One for each round: the log ratio by which terms of a sum may differ."""
    draw_count: int = 48
    """In each round. Twice as many if integral matching is impossible."""
    matched_count: int = 2
    """The best draws by integral matching that are fitted in each round."""
    simulated_count: int = 6
    """The best draws by simulation that are fitted in each round."""
    negative_fraction: float = 0.25
    """After the first round, half of the draws negate each constant with this probability."""
    crossover_fraction: float = 0.5
    """After two rounds, half of the draws keep this fraction of the best fit's constants."""
    horizons: tuple[float, ...] = (0.12, 0.35)
    """Every other round first fits these fractions of each trajectory, as oscillations need."""
    min_horizon_samples: int = 8
    agreement_ratio: float = 1.03
    """Fits whose losses are within this ratio have found the same optimum."""
    max_deviance: float = 6.0
    """A fit is significantly worse if observations x log(loss ratio) exceeds this."""
    exact_loss: float = 1e-8
    """A smaller loss is the integrator's error."""
    min_agreement_count: int = 2
    good_loss: float = 0.2
    min_observations_per_unknown: int = 4
    """A fit from guesses of all constants, with a good loss on this much data, needs no other."""
    misfit_agreement_count: int = 8
    """An optimum that leaves systematic residuals is accepted when this many fits agree."""
    max_exchanges: int = 4
    poor_loss: float = 1.5
    """A larger loss explains so little that the search goes on."""
    work_budget: float = 3e9
    """Integrator steps x their arithmetic, after which no further start is fitted."""


class MultistartSearch:
    """`fits` collects every local optimum, in the order in which they were found."""

    def __init__(
        self,
        problem: EstimationProblem,
        guesses: dict[str, float],
        config: MultistartConfig,
        seed: int,
        on_step: StepCallback,
    ) -> None:
        self.problem, self.guesses, self.config = problem, guesses, config
        self.fits: list[Evaluation] = []
        self.matched_constants: Array | None = None
        """The latest round's best by integral matching."""
        self._rng, self._on_step = np.random.default_rng(seed), on_step
        self._matcher, self._model = IntegralMatcher(problem), ResidualModel.for_search(problem)
        self._is_stopped, self._iteration_count = False, 0
        self._is_guessed = guesses.keys() >= set(problem.system.constant_names)

    @property
    def best_fit(self) -> Evaluation:
        """Of equally good fits, the one with the fewest unexpected signs.

        Next, it is the one whose hidden states fade soonest. So absorption is taken to be faster
        than elimination, where the two rates can be exchanged.

        The fit from the user's guesses is preferred unless another is significantly better.
        """
        if self.guesses and self.list_plausible_fits()[0] is self.fits[0]:
            return self.fits[0]
        signs = np.sign(self.problem.system.initial_constants)
        is_hidden = np.isnan(self.problem.scales.ranges)

        def rank_fit(fit: Evaluation) -> tuple[int, float]:
            magnitudes = np.abs(fit.integration.path[:, is_hidden])
            persistence = np.sum(magnitudes / (magnitudes.max(axis=0) + 1e-300)) / len(magnitudes)
            return int((fit.parameters.constants * signs < 0).sum()), round(persistence, 1)

        return min(self.list_best_fits(), key=rank_fit)

    def list_plausible_fits(self) -> list[Evaluation]:
        """Return the fits that a likelihood ratio test cannot tell from the best."""
        ratio = np.exp(self.config.max_deviance / len(self.problem.observations.values))
        return self._list_fits_within(np.clip(ratio, self.config.agreement_ratio, 2.0))

    def list_best_fits(self) -> list[Evaluation]:
        return self._list_fits_within(self.config.agreement_ratio)

    def explains_data(self, fit: Evaluation) -> bool:
        """Return whether the residuals of `fit` are negligible, or small and uncorrelated."""
        return fit.loss < self.config.exact_loss or (
            fit.loss < self.config.poor_loss
            and not has_serial_correlation(self.problem.observations, fit.residuals)
        )

    @np.errstate(all="ignore")
    def run_round(self, index: int) -> bool:
        """Draw, screen and fit one round of starts. Return whether the search is finished."""
        config, problems = self.config, self._list_horizon_problems() if index % 2 else []
        for start in self._generate_starts(index, problems[0] if problems else self.problem):
            for problem in problems:
                model = ResidualModel.for_search(problem)
                start = minimize_loss(problem, start, model, config.fitting).parameters
            self.fit_start(start)
            if self._is_stopped or self._has_converged():
                return True
        return self._has_converged()

    @np.errstate(all="ignore")
    def try_exchanged_constants(self) -> None:
        """Refit the best with a hidden state's constant exchanged for one of a measured state.

        Such a pair, as the rates of absorption and elimination are, often has a second solution.
        """
        system, is_hidden = self.problem.system, np.isnan(self.problem.scales.ranges)
        names = collect_constants(compress(system.rates, is_hidden))
        constants, states = self.best_fit.parameters
        is_free = system.lower_bounds < system.upper_bounds
        is_own = np.isin(system.constant_names, list(names))
        pairs = product(np.flatnonzero(is_free & is_own), np.flatnonzero(is_free & ~is_own))
        for pair in islice(map(list, pairs), self.config.max_exchanges):
            exchanged = constants.copy()
            exchanged[pair] = constants[pair[::-1]]
            if not self._is_stopped:
                self.fit_start(Parameters(system.clip_constants(exchanged), states))

    def fit_start(self, start: Parameters) -> Evaluation:
        fit = minimize_loss(self.problem, start, self._model, self.config.fitting, self._count_step)
        self.fits.append(fit)
        self._count_step(fit.mse)
        return fit

    def _list_fits_within(self, ratio: float) -> list[Evaluation]:
        limit = ratio * min(fit.loss for fit in self.fits) + self.config.exact_loss
        return [fit for fit in self.fits if fit.loss <= limit]

    def _count_step(self, mse: float) -> bool:
        self._iteration_count += 1
        size, slot_count = len(self.problem.system.rates), self.problem.system.tape.slot_count
        step_cost = 1000 + size * (10 * slot_count + 10 * size**2)
        work = self._iteration_count * step_cost * (len(self.problem.data) + 200)
        self._is_stopped = self._on_step(mse) or work > self.config.work_budget
        return self._is_stopped

    def _has_converged(self) -> bool:
        config, best = self.config, self.best_fit
        if self.explains_data(best):
            is_good_guess = (
                self._is_guessed and best is self.fits[0] and best.loss < config.good_loss
            )
            min_count = config.min_observations_per_unknown * self.problem.unknown_count
            if is_good_guess and len(best.residuals) >= max(min_count, MIN_RESIDUAL_COUNT):
                return True
            return len(self.list_best_fits()) >= config.min_agreement_count
        is_confirmed = len(self.list_best_fits()) >= config.misfit_agreement_count
        return is_confirmed and best.loss < config.poor_loss

    def _generate_starts(self, index: int, horizon: EstimationProblem) -> Iterator[Parameters]:
        """Yield the user's guess, the best by integral matching, then the best by simulation."""
        problem, config, system = self.problem, self.config, self.problem.system
        if not index and self._is_guessed:
            yield self._build_guess(system.initial_constants)
        count = config.draw_count * (1 if self._matcher.window_count else 2)
        constants, states = sample_magnitudes(
            problem, self.guesses, count, config.spreads[index], self._rng
        )
        if index:
            is_negated = self._rng.random(constants.shape) < config.negative_fraction
            is_negated &= self._rng.random((count, 1)) < 0.5
            constants = system.clip_constants(np.where(is_negated, -constants, constants))
        if index > 1:
            is_kept = self._rng.random(constants[::2].shape) < config.crossover_fraction
            is_kept[is_kept.all(axis=1)] = False
            constants[::2] = np.where(is_kept, self.best_fit.parameters.constants, constants[::2])
        # A hidden state starts at its magnitude or empty.
        states *= self._rng.random(states.shape) < 0.7
        if index > 1:
            states[::2] = np.median(self.best_fit.parameters.initial_states, axis=0)
        starts = list(map(Parameters, constants, problem.guess_initial_states(states[:, None])))
        if not index and self.guesses and not self._is_guessed:
            yield self._build_guess(constants[0])
        if self._matcher.window_count:
            matches = [self._matcher.match_constants(start.constants) for start in starts]
            order = np.argsort(np.nan_to_num([loss for _, loss in matches], nan=np.inf))
            matched = [starts[k]._replace(constants=matches[k][0]) for k in order[: count // 4]]
            self.matched_constants = matched[0].constants
            yield from matched[: config.matched_count]
            starts += matched[config.matched_count :]
        model = ResidualModel.for_search(horizon)
        screened = [
            evaluate_parameters(horizon, start, model, config.screening, with_sensitivities=False)
            for start in starts
        ]
        # The even draws are near the guesses or the best fit, and must not displace the others.
        halves = [sorted(screened[parity::2], key=attrgetter("loss")) for parity in (0, 1)]
        ranked = [each.parameters for pair in zip(*halves, strict=False) for each in pair]
        yield from ranked[: config.simulated_count]

    def _build_guess(self, draw: Array) -> Parameters:
        """Return the user's guesses, with the constants of `draw` where there is none."""
        system = self.problem.system
        is_guessed = np.isin(system.constant_names, list(self.guesses))
        defaults = [self.guesses.get(name, 0.0) for name in system.variables[: len(system.rates)]]
        return Parameters(
            np.where(is_guessed, system.initial_constants, draw),
            self.problem.guess_initial_states(np.array(defaults)),
        )

    def _list_horizon_problems(self) -> list[EstimationProblem]:
        data, problems = self.problem.data, []
        lengths: Array = np.diff(data.offsets)
        for fraction in self.config.horizons:
            counts = np.maximum(fraction * lengths, self.config.min_horizon_samples).astype(int)
            if (counts < lengths / 1.5).any():
                stops = data.offsets[:-1] + np.minimum(counts, lengths)
                heads = data.take_slices(list(map(slice, data.offsets[:-1], stops)))
                problems.append(self.problem.with_data(heads))
        return problems
