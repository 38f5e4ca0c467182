"""The thresholds of the search for an ODE's network. MSEs are of states scaled to [-1, 1]."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OdeSearchConfig:
    """What decides how long candidates train, how they rank, and when the search stops."""

    search_samples: int = 1500
    """Networks are compared on about this many samples. Only the best trains on more."""
    min_search_steps: int = 30
    """Under a smaller step limit, only the first network is trained."""
    cost_budget: float = 7e8
    """Steps x weights x samples x states, after which no further network is tried."""
    exploration_trials: int = 5
    """After this many trials, only candidates with the best one's kind of prior are tried."""
    agreement_tolerance: float = 0.15
    agreement_count: int = 3
    """This many networks with log errors within `agreement_tolerance` are at the noise floor."""

    target_mse: float = 2e-11
    """Training stops at this open-loop MSE."""
    first_order_target_mse: float = 4e-6
    """The same for Adam and L-BFGS."""
    negligible_mse: float = 1e-7
    max_first_stage_rounds: int = 6
    max_loss_ratio: float = 0.5
    """The first stage is repeated while each round leaves at most this fraction of the loss."""
    divergence_variance_ratio: float = 5.0
    divergence_variance: float = 0.05
    """A stage has diverged if it multiplies the variance by that ratio, to above this."""
    mse_ratio_tolerance: float = 1.05
    """An open-loop MSE within this ratio of the path's own MSE needs no longer segments."""
    tolerated_residual_count: int = 15
    """With many samples the ratio is smaller: what this many more residuals would add."""

    max_white_correlation: float = 1.6
    """The maximum `FitState.correlation_length` of white residuals."""
    max_open_loop_ratio: float = 1.5
    """At the noise floor, the open-loop MSE is within this ratio of the path's own MSE."""
    max_validation_ratio: float = 4.0
    """With hidden states, a larger ratio of validation to training MSE means overfitting."""
    max_perturbation_mse: float = 4e-3
    """How much the noise in an initial state may add to the open-loop MSE."""
    max_perturbation_fraction: float = 0.08
    """The same as a fraction of the path's variance, for a path that hardly moves."""
    parameter_penalty: float = 3.0
    """In deviance per parameter: between Akaike's 2 and Schwarz's log of the sample count."""
    validation_weight: float = 0.1
    max_excursion_ratio: float = 100.0
    diverged_mse_fraction: float = 0.5
    """An open-loop MSE above this fraction of the measurements' variance has diverged."""
    tracking_mse_fraction: float = 0.05
    """A windowed MSE below this fraction tracks the measurements."""


SEARCH_CONFIG = OdeSearchConfig()
