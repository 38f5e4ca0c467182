"""The thresholds and effort limits of the multiscale search."""

from dataclasses import dataclass

from kan_engine.dynamics.equations.least_squares import SolverSettings

_SCORING_SETTINGS = SolverSettings(
    tolerance=1e-5, loss_tolerance=3e-3, max_iterations=12, steps_per_sample=10, base_steps=1000
)


@dataclass(frozen=True)
class MultiscaleConfig:
    """Errors and changes are of asinh(value / crossover), and so relative for large values."""

    max_states: int = 12
    min_samples: int = 8
    """A shorter trajectory is not used to select coordinates or to regress rates."""

    # Integral matching
    max_samples: int = 320
    """Candidates are compared on at most about this many samples."""
    max_trajectories: int = 8
    max_jump: float = 2.5
    """A larger change to or from zero is not resolved by the samples."""
    min_rate_error: float = 5e-3
    """The least relative error of an integrated term."""
    curvature_error: float = 0.1
    """The quadrature error, as a fraction of the second difference of a state's changes."""
    significant_change: float = 6.0
    """In standard deviations."""

    # Scoring
    scoring: SolverSettings = _SCORING_SETTINGS
    robust_scale_stds: float = 3.0
    robust_scale_spreads: float = 0.02
    """The Cauchy scale is the larger of these multiples of a state's noise and of its spread."""
    exact_error: float = 5e-5
    """Smaller RMS residuals are the scoring solver's error."""
    max_error_spreads: float = 0.05
    """A system approximates the data if each RMS residual is below this fraction of the spread."""


MULTISCALE_CONFIG = MultiscaleConfig()
