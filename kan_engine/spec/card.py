"""What is known about a model without loading its weights."""

from typing import Literal

from pydantic import Field

from kan_engine.spec.base import Spec
from kan_engine.spec.columns import Column
from kan_engine.spec.dynamics import Dynamics
from kan_engine.spec.estimates import FitStatistics
from kan_engine.spec.formula import FormulaText
from kan_engine.spec.metrics import Metrics
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.spec.operator import OperatorSummary
from kan_engine.spec.pde import PdeReport
from kan_engine.spec.task import Task


class ModelColumn(Column):
    """A column that a model reads or gives, with its range in the training rows."""

    role: Literal["input", "target", "time", "state", "control", "constant"]


class ModelCard(Spec):
    """A model's description."""

    task: Task
    parameters: int
    """Every trained number, over all members."""
    edges: int = 0
    members: int = 1
    """Networks whose outputs are averaged."""
    network: NetworkSpec | None = None
    """With every default filled in; of the first member. Null for a formula."""
    network_inputs: int = 0
    """A category makes several."""
    formula: FormulaText | None = None
    dynamics: Dynamics | None = None
    """Of an ODE model."""
    pde: PdeReport | None = None
    """Of a PDE's solution."""
    operator: OperatorSummary | None = None
    """Of an operator model."""
    fit_statistics: FitStatistics | None = None
    """Correlations, chi-square, AIC and BIC of a model that consists of fitted constants."""
    columns: tuple[ModelColumn, ...]
    metrics: Metrics
    importance: dict[str, float] = Field(default_factory=dict)
    """Each input's share of how far predictions move when one column is shuffled, largest first."""
    likelihoods: dict[str, LikelihoodSummary] = Field(default_factory=dict)
    """The noise model, the loss and the down-weighted rows of each target or state."""
    notices: tuple[str, ...] = ()
    """What was done to the data, and what a user should know before relying on the model."""
