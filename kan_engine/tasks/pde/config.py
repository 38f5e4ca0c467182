"""Tuning values of the PDE solver. Residuals are relative to their terms, and errors to a field's
standard deviation. Costs are estimated seconds on one core, which keeps a run deterministic.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CollocationConfig:
    residuals_per_weight: float = 4.0
    max_residuals_per_weight: float = 16.0
    min_points: int = 600
    max_jacobian_entries: int = 100_000_000
    pool_factor: int = 6
    """Candidates for each collocation point. They also measure the residual on fresh points."""
    adaptive_fraction: float = 0.5
    """Of the points, which are drawn by their residual. The rest are uniform."""
    adaptive_power: float = 1.5
    """The density of those points is the residual to this power."""
    min_wavenumber: float = 1.5
    """On [-1, 1]. It gives a derivative its size where the solution is flat."""
    max_generalization_gap: float = 2.0
    """More points are drawn if fresh ones have a residual this many times that of training."""


@dataclass(frozen=True)
class SearchConfig:
    round_steps: int = 8
    """Levenberg-Marquardt steps between two draws of the collocation points."""
    first_order_round_steps: int = 250
    stall_factor: float = 1.5
    """Training has stalled if the residual falls by less than this factor in a few rounds."""
    exhaustion_rounds: int = 12
    """A network that cannot grow stops once it has stalled for this many rounds."""
    max_stage_rounds: int = 40
    growth_factor: float = 1.4
    """Of each hidden layer's width, and of a separable network's grid."""
    min_growth_gain: float = 1.3
    """A network that gains less than this factor from growing does not grow again."""
    max_parameters: int = 2_500
    """Of one window's network."""
    target_error: float = 1e-8
    target_cost: float = 0.5
    """Past this cost, the error at which training stops rises with the square of the cost."""
    max_cost: float = 60.0
    tolerance_cost_factor: float = 5.0
    """A task with a `tolerance` may cost this many times `max_cost`."""
    converged_error: float = 1e-3
    max_converged_residual: float = 1e-2
    """Above it, the linearisation behind the error estimate cannot be relied on."""
    max_window_residual: float = 3e-3
    max_window_error: float = 1e-2
    """A window is divided if the first networks end above either limit."""
    max_decisive_residual: float = 1e-5
    """An architecture that ends its first stage below this has won the race."""
    max_windows: int = 64


@dataclass(frozen=True)
class MeasurementConfig:
    max_values: int = 50_000
    max_search_values: int = 3_000
    """The last rounds fit up to `max_values`, and the earlier ones this many."""
    initial_share: float = 30.0
    """The weight of the mean squared misfit, where that of an equation's residual is 1."""
    min_share: float = 1e-3
    max_share_decay: float = 3.0
    """In one round."""
    negligible_residual: float = 0.04
    """As a fraction of the misfit."""
    weight_prior_std: float = 1.0


@dataclass(frozen=True)
class PdeConfig:
    collocation: CollocationConfig = CollocationConfig()
    search: SearchConfig = SearchConfig()
    measurements: MeasurementConfig = MeasurementConfig()


DEFAULT_CONFIG = PdeConfig()
