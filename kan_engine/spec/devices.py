"""Which device `"device": "auto"` prefers. `python -m benchmarks.gpu routing` checks the limits."""

from kan_engine.spec.capabilities import SelectsOptimizer
from kan_engine.spec.columns import Profile
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.run import RunSpec

MIN_SEARCH_ROWS = 20_000
MIN_TABLE_COST = 10**7
"""Parameters times rows."""
MIN_ODE_COST = 10**8
MIN_MINI_BATCH_PARAMETERS = 200_000


def prefers_gpu(spec: RunSpec, profile: Profile, parent_parameters: int = 0) -> bool:
    """Return whether a resolved run has enough work in each step to repay a GPU's launches.

    Most of an edit's work is done on the host, so edits stay on the CPU.
    """
    parameter_count = spec.count_given_parameters(profile, parent_parameters)
    if spec.edits:
        return False
    if isinstance(spec.task, SelectsOptimizer):
        return parameter_count >= MIN_MINI_BATCH_PARAMETERS
    if isinstance(spec.task, OdeTask):
        return parameter_count * profile.rows >= MIN_ODE_COST
    if not parameter_count:
        return profile.rows >= MIN_SEARCH_ROWS and spec.training.select_optimizer(1, 1) == "lm"
    return parameter_count * profile.rows >= MIN_TABLE_COST
