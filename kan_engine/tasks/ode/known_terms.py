"""Starting values for the constants of known terms that are trained beside a network."""

import numpy as np

from kan_engine.dynamics.equations.integral_matching import IntegralMatcher
from kan_engine.dynamics.equations.magnitudes import sample_magnitudes
from kan_engine.dynamics.equations.problem import EstimationProblem
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.spec.expression import Expression
from kan_engine.tasks.ode.problem import OdeProblem

DRAW_COUNT = 100
TERM_SPREAD = 1.0


def initialize_known_rates(problem: OdeProblem) -> tuple[Expression, ...] | None:
    """Return the task's known rates, with each constant that has no guess matched to the data.

    The match ignores the network, so it gives only the order of magnitude. It needs every state.
    """
    task = problem.task
    rates = task.build_known_rates()
    if not rates or task.field or task.hidden_states:
        return rates
    guessed = {name: (value, value) for name, value in task.guesses.items()}
    system = EquationSystem(rates, task.variables, task.bounds | guessed)
    if not system.is_small or (system.lower_bounds == system.upper_bounds).all():
        return rates
    data = problem.parsed.data.select_samples(problem.split.train)
    estimation = EstimationProblem.from_trajectories(system, data)
    if not (matcher := IntegralMatcher(estimation)).window_count:
        return rates
    with np.errstate(all="ignore"):
        rng = np.random.default_rng(0)
        draws = sample_magnitudes(estimation, task.guesses, DRAW_COUNT, TERM_SPREAD, rng)[0]
        matches = [matcher.match_constants(draw) for draw in (system.initial_constants, *draws)]
    losses = np.nan_to_num([loss for _, loss in matches], nan=np.inf)
    return system.build_expressions(matches[int(losses.argmin())][0])
