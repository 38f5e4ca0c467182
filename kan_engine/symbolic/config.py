"""The thresholds and effort limits of the formula search."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SearchRound:
    row_count: int
    max_expansions: int
    stall_factor: float
    """Scales the number of expansions without improvement that ends the round."""


@dataclass(frozen=True)
class SearchConfig:
    """Lengths and penalties are in nats. An extra length is measured from that of a power law."""

    # Rounds of the search for a table's target. The weights are estimated before each.
    first_round: SearchRound = SearchRound(row_count=256, max_expansions=10, stall_factor=0.5)
    main_round: SearchRound = SearchRound(row_count=256, max_expansions=90, stall_factor=1.0)
    last_round: SearchRound = SearchRound(row_count=1024, max_expansions=12, stall_factor=0.25)
    max_noisy_work: int = 60_000
    """In tape instructions of fitted forms, of which a core completes about 10,000 a second."""
    max_noise_free_work: int = 100_000
    skeleton_work: int = 2_000
    max_robust_restarts: int = 3
    """The first round is repeated while its best form reveals new outliers."""
    max_pilot_count: int = 10
    """The candidates that are refitted robustly, to select the one that identifies outliers."""
    pilot_reweightings: int = 4
    max_score_gap: float = 25.0
    """A parameterization that trails the best by more is dropped."""
    carried_candidate_count: int = 8
    """For each effective sample size, from one round to the next."""
    finalist_count: int = 6
    final_row_count: int = 10_000
    max_selection_sample_size: int = 1000
    """More residuals would only select ever longer formulas for ever smaller gains."""
    max_inputs: int = 12

    # Initial forms
    min_zero_gap: float = 0.05
    """An input of both signs may divide if no magnitude is below this fraction of the median."""
    sum_product_count: int = 900
    """The number of library products from which sparse sums are selected."""
    long_sum_product_count: int = 16_000
    beam_width: int = 4
    max_sum_terms: int = 6
    sum_sample_size: int = 25
    seed_product_count: int = 5
    """All pairs of this many shortest products join the beam."""
    elimination_product_count: int = 14
    max_rational_degree: int = 4
    max_rational_monomials: int = 21
    """In the numerator, and likewise in the denominator."""

    # Moves that are fitted in one expansion
    product_moves: int = 14
    edge_moves: int = 12
    restart_moves: int = 8
    short_product_count: int = 700
    """The number of products screened at a site that does not use the full library."""
    ranked_argument_count: int = 4
    """The number of (site, argument) pairs, ranked by step functions, that try every template."""
    edge_sample_size: int = 70
    """An edge adds several parameters, so a weak one is never tried at a smaller sample size."""
    max_free_powers: int = 30
    min_unfreezing_gain: float = 0.1
    """A form is expanded again if free exponents lower its log RMSE by this much."""
    max_fit_attempts: int = 3
    """For one nested structure, from different starting values."""
    pruned_per_batch: int = 8

    # Selection of the candidate to expand
    effective_sample_sizes: tuple[float, ...] = (8.0, 24.0, 70.0, math.inf)
    """Candidates are ranked as if on this many residuals. A small size favors short forms."""
    default_sample_size: float = 20.0
    extra_length_limits: tuple[float, ...] = (14.0, 22.0, 32.0, 8.0, 18.0, 45.0, 27.0, math.inf)
    """Expansions cycle through these limits: long forms fit better, short ones lead to the law."""
    max_parent_extra_length: float = 16.0
    """Measured from the best candidate's length."""
    poor_fit_log_rmse: float = -3.0
    """Residuals of 5% of the values."""
    noise_free_log_rmse: float = -7.0
    """Below this, residuals are more likely approximation error than noise."""
    max_solved_extra_length: float = 28.0
    """A longer exact form does not end the search, since a shorter one may exist."""

    # Skeletons
    skeleton_row_count: int = 48
    """Every skeleton is fitted to this many rows, evenly spaced in the order of its argument."""
    refitted_skeleton_count: int = 32
    proposed_skeleton_count: int = 12
    separability_tolerance: float = 1.5
    """The surrogate's interaction term is negligible below this multiple of its RMSE."""
    max_decompositions: int = 3
    max_additive_error: float = 0.25
    """The RMSE of the logarithms of derivative ratios, up to which the inputs are summed."""
    skeleton_interval: int = 12
    """Skeletons are tried again after this many expansions."""
    index_candidate_count: int = 24
    max_index_residual_fraction: float = 0.7
    """A step function of one product must leave less than this of a power law's SSE."""

    short_extra_length: float = 12.0
    """A shorter form whose residuals have no structure ends the search."""
    top_template_count: int = 8
    """The edge templates that the single-index sweep fits at each site."""
    max_singular_value_ratio: float = 0.15
    """Of the second singular value of the log derivatives to the first."""

    # Shifted inputs. An offset ratio is an input's distance from zero over its span.
    min_offset_ratio: float = 3.0
    """From this ratio, an input is also searched as a shifted variable."""
    far_offset_ratio: float = 30.0
    """From this ratio, the shifted variable is preferred."""

    # Implausible forms
    pole_penalty: float = 12.0
    partial_cycle_penalty: float = 12.0
    """For a periodic function with a fitted frequency and less than one cycle in the data."""
    fitted_argument_penalty: float = 1.5
    """For each function whose argument has a fitted scale, and so could absorb any unit."""
    max_term_ratio: float = 1e7
    """A bracket whose terms differ by this factor at every row is degenerate."""
    negligible_fraction: float = 0.02
    """A fixed term below this fraction of its sum is tested for removal."""

    # Simple numbers
    snaps_constants: bool = True
    measured_constant_penalty: float = 1.0
    """Lowers a coefficient's log odds of being simple, for each other constant that is not."""


DEFAULT_SEARCH_CONFIG = SearchConfig()
