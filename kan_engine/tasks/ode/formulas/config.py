"""The thresholds and effort limits of the ODE formula search."""

from dataclasses import dataclass

from kan_engine.dynamics.trainer import ShootingStage

_NOISY_STAGE = ShootingStage(segment_length=24, continuity_weight=100.0, max_steps=14)
_NOISE_FREE_STAGE = ShootingStage(segment_length=1, continuity_weight=None, max_steps=10)


@dataclass(frozen=True)
class OdeFormulaConfig:
    """Lengths and scores are in nats. Errors are in scaled units unless stated otherwise."""

    # Integral matching
    max_integral_samples: int = 320
    """Its matrices are dense. With more samples, the regression is on the network's rates."""
    spline_degree: int = 7
    unobserved_std_factor: float = 3.0
    """A missing value is taken from the path, with this many times a measurement's noise."""
    whitened_error_floor: float = 0.02
    """Smaller whitened residuals mean that the only noise was the quadrature error."""

    # Regression of one rate
    max_rate_rows: int = 256
    network_relative_error: float = 1e-4
    """The precision of a network's rates, as a fraction of their standard deviation."""
    max_products: int = 1000
    monomials_per_variable: int = 10
    max_length: float = 80.0
    max_rate_work: int = 12_000
    """The tape instructions of the forms that one rate's search may fit."""
    max_work: int = 100_000
    """The same over all searches of a run, after which no further pass starts."""
    max_expansions: int = 24
    max_options: int = 10
    correlated_sample_size: int = 24
    """The effective sample size of the correlated errors of a network or a quadrature."""
    max_polynomial_sample_size: int = 40
    noise_free_log_rmse: float = -7.0
    """A smaller residual is attributed to the quadrature, not to noise."""
    hill_exponents: tuple[float, ...] = (1.0, 2.0, 3.0, 4.0)
    max_saturation_log_rmse: float = -4.5
    """Saturating terms are tried only if a sparse sum fits this well, which needs low noise."""
    sample_size_factors: tuple[float, ...] = (0.4, 0.15, 0.06, 3.0, 0.025)
    """The best candidate at each of these multiples of the sample size is simulated."""

    # Sparse regression of all rates
    min_direct_samples: int = 20
    """With fewer of some state, white residuals prove little, so a network is trained first."""
    max_regression_states: int = 16
    max_transfer_states: int = 6
    """With more states, fluxes become shared only by merging."""
    max_library_products: int = 130
    max_regression_columns: int = 1200
    max_regression_elements: int = 10_000_000
    half_saturation_fractions: tuple[float, ...] = (0.1, 0.5)
    """Of a variable's maximum."""
    dense_degrees: tuple[int, ...] = (1, 2, 3)
    max_dense_columns: int = 64
    max_terms_per_rate: int = 6
    subset_expansions: int = 15
    max_proposals: int = 6
    rival_margin: float = 6.0
    """A proposal whose predicted score is worse than the best one's by more is not fitted."""
    relaxation_rate: float = 1.5
    """The trial decay rate of a quasi-steady state, per sampling interval."""
    max_regression_rounds: int = 8
    min_error_ratio: float = 1e-2
    """Without noise, a state's weight is the inverse of its error, up to this ratio."""

    # The prior, beyond that of each term's form
    constant_term_length: float = 1.5
    negativity_length: float = 3.0
    """For a term that could drive a state below zero, where the data never does."""
    max_negative_fraction: float = 0.02
    """Of a state's maximum. A smaller negative value is noise."""
    shared_rate_length: float = 0.5
    """For each further rate that a flux is in, besides the choice of that rate."""
    unusual_stoichiometry_length: float = 1.5
    """For each factor other than 1 or -1, and for a flux that has one sign in several rates."""
    repeated_product_length: float = 1.0
    stoichiometric_ratios: tuple[float, ...] = (1.0, 2.0, 0.5)
    max_merge_ratio: float = 1.4
    """Two fluxes are merged on trial if their coefficients are within this of a simple ratio."""

    # Scoring of a system
    solver_error: float = 1e-7
    """Smaller residuals count as zero."""
    exact_error: float = 3e-7
    relative_tolerance: float = 3e-3
    """An integration step's error, as a fraction of the noise."""
    min_sample_size: int = 14
    """The effective sample size of each state without noise, where residuals are correlated."""
    max_sample_size: int = 150
    """For each state. A larger one admits terms that only fit an instrument's systematic errors."""
    robust_reweightings: int = 2

    # Selection
    short_length: float = 25.0
    """About three quadratic terms. No general form is searched for a shorter rate that fits."""
    max_sweeps: int = 3
    max_noise_updates: int = 4
    max_passes: int = 3
    """Each pass repeats the regressions along the path of the best system so far."""
    min_pass_gain: float = 5.0
    max_path_mse_ratio: float = 2.0
    """A path whose MSE exceeds the reference by this factor is not used for a regression."""
    max_white_mse_ratio: float = 10.0
    """The same if its residuals are white."""
    max_cost: float = 2e10
    """The arithmetic operations of all path fits, after which no further system is fitted."""
    max_flow_elements: int = 30_000_000
    """Samples x states**2. A larger system has no search."""
    max_stability_tests: int = 60

    # Comparison with the network
    noisy_stage: ShootingStage = _NOISY_STAGE
    noise_free_stage: ShootingStage = _NOISE_FREE_STAGE
    max_residual_fraction: float = 0.5
    """A fitted path must leave less than this fraction of the measurements' variance."""
    max_loss_ratio: float = 1.1
    max_effective_parameters: int = 40
    """At most this many of a network's weights are assumed to be determined by the data."""

    # Report
    max_rival_score_gap: float = 12.0
    display_error_floor: float = 1e-4
    min_display_r2: float = 0.9
    """Below this open-loop R2, the standard errors select the digits."""


FORMULA_CONFIG = OdeFormulaConfig()
