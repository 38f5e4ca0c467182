"""The interface of a task, with its input, its result and its optional capabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import pandas as pd
import torch

from kan_engine.models.base import Model
from kan_engine.networks.network import Network
from kan_engine.optim.progress import Progress
from kan_engine.spec.base import Spec
from kan_engine.spec.columns import Profile
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.run import RunSpec


@dataclass(frozen=True)
class Job:
    """A task's input. The spec's columns are resolved, and `progress` holds the budget."""

    frame: pd.DataFrame
    profile: Profile
    spec: RunSpec
    progress: Progress
    device: torch.device
    parent: Model | None
    """A stored model to continue from."""
    cache: dict[str, Any] = field(default_factory=dict, init=False)
    """Results that the network's and the formula's stages of one run both need."""


class Fitted(NamedTuple):
    """The result of `fit`."""

    model: Model
    """The recommended model, which is one of the other two."""
    formula_model: Model | None
    network_model: Model | None
    """None if every target has a typed formula and no network was requested."""


class Task(ABC):
    """Trains models for one kind of problem. It is stateless, and is listed in `tasks.registry`.

    A subclass may also implement `SupportsEdits` and `SupportsFormulas`.
    """

    spec_classes: ClassVar[tuple[type[Spec], ...]]
    """The values of `RunSpec.task` that it accepts. Each implements `spec.task.TaskSpec`."""
    model_class: ClassVar[type[Model]]
    """The class of its models, which `load_model` finds by its `kind`."""

    @abstractmethod
    def fit_model(self, job: Job) -> Model:
        """Train a model, starting from `job.parent` if there is one."""


@runtime_checkable
class SupportsEdits(Protocol):
    """A task that accepts `RunSpec.edits`."""

    def edit_model(self, job: Job) -> Model:
        """Return `job.parent` with `job.spec.edits` applied, retrained on the job's data."""


class FormulaSearchResult(NamedTuple):
    """A formula, if one was found, and the network that it is compared with."""

    formula_model: Model | None
    network_model: Model | None
    """None only beside a typed formula."""
    timeout_notices: Sequence[str] = ()
    """Empty unless the search reached its time limit."""
    is_preferred: bool = False
    """True recommends the formula whatever its scores are."""
    fits_training_data: bool = True
    """False rejects a formula that is neither preferred nor given by the user."""


class NoFormulaError(Exception):
    """A network has no formula. The message completes "There is no formula, as ..."."""


@runtime_checkable
class SupportsFormulas(Protocol):
    """A task that accepts `RunSpec.formula`, and converts networks whose edges are all fixed."""

    def search_formula(
        self, job: Job, spec: FormulaSpec, fit_network: Callable[[Job], Model]
    ) -> FormulaSearchResult:
        """Search for a formula and call `fit_network`, in the order that suits the task."""

    def build_formula_model(self, job: Job, model: Model, network: Network) -> Model:
        """Convert `model`, whose one network is `network`, or raise `NoFormulaError`."""
