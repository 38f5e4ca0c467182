"""The report on fitted constants, which has one shape for tables, ODEs and PDEs."""

from typing import Annotated, Literal

from pydantic import Field

from kan_engine.spec.base import Spec

DEFAULT_CONFIDENCE = 0.95

Confidence = Annotated[float, Field(ge=0.5, le=0.9999)]


class Estimate(Spec):
    """A fitted number."""

    value: float
    standard_error: float | None = None
    """Null if the constant is fixed, ends at a bound, or is not identifiable."""
    lower: float | None = None
    """The confidence interval's lower limit. Null with a method: the data sets no such limit."""
    upper: float | None = None
    interval_method: Literal["wald", "profile"] | None = None
    """`wald` is a Student's t multiple of the standard error, and `profile` the profile likelihood
    interval, where the two differ. Null if there is no interval."""
    unit: str | None = None
    """Derived from the task's `units`."""


class FitStatistics(Spec):
    """The statistics of a fit of constants as a whole. Those that are undefined are null."""

    observations: int
    """The measured values that were fitted."""
    parameters: int
    """Everything that was estimated: constants, initial states and the noise model."""
    degrees_of_freedom: float
    """Of the residuals."""
    confidence: float
    """The coverage of each constant's interval."""
    correlations: dict[str, dict[str, float]] = Field(default_factory=dict)
    """Between the constants that have a standard error, as a symmetric matrix."""
    chi_square: float | None = None
    """The sum of squared residuals in units of the task's `sigma`, without outliers."""
    reduced_chi_square: float | None = None
    """Per degree of freedom. It is near 1 if both the equation and `sigma` are right."""
    log_likelihood: float | None = None
    aic: float | None = None
    """Akaike's information criterion. Lower is better, among fits to the same values."""
    aicc: float | None = None
    """AIC with the correction for small samples."""
    bic: float | None = None
    """The Bayesian information criterion."""
