"""The run spec, and the validation that needs only the dataset's profile."""

from typing import Literal, Self

from pydantic import Field, field_validator

from kan_engine.spec.base import InputError, Seed, Spec
from kan_engine.spec.capabilities import ChecksSettings
from kan_engine.spec.column_roles import find_subject_column
from kan_engine.spec.columns import Profile
from kan_engine.spec.convolution import resolve_arranged_inputs
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.edits import MAX_EDITS, Edit
from kan_engine.spec.estimates import DEFAULT_CONFIDENCE, Confidence
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.tables import TableTask
from kan_engine.spec.task import Task
from kan_engine.spec.training import Marked, SplitSpec, TrainingSpec


class RunSpec(Spec):
    """A task, with optional network, training and split settings."""

    task: Task
    network: NetworkSpec | None = None
    """Trained as given. Without one, it is chosen from the data."""
    training: TrainingSpec = TrainingSpec()
    split: SplitSpec = SplitSpec()
    formula: bool | FormulaSpec = False
    """Also search for a closed-form model."""
    edits: tuple[Edit, ...] = Field(default=(), max_length=MAX_EDITS)
    """Changes to the parent model, made in order."""
    confidence: Confidence = DEFAULT_CONFIDENCE
    """The coverage of the confidence intervals of fitted constants."""
    seed: Seed = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @field_validator("network", mode="before")
    @classmethod
    def _replace_empty_network(cls, network: object) -> object:
        return None if network == {} else network

    def resolve_columns(self, profile: Profile) -> Self:
        """Return the spec with default columns resolved, or raise `InputError` if `profile` is
        unfit.
        """
        for name in self._split_columns:
            profile.get_column(name)
        task = self.task.resolve_columns(profile, reserved=frozenset(self._split_columns))
        if isinstance(task, ChecksSettings):
            task.check_settings(self.network, self.training, self.split)
        network = self.network
        if network and network.input_shape:
            task, network = resolve_arranged_inputs(task, network, profile)
        if network and network.layers:
            network.check_size(*task.get_network_shape(profile))
        if self.formula:
            (FormulaSpec() if self.formula is True else self.formula).check_task(task, profile)
        if task.kind == "ode" and isinstance(self.formula, FormulaSpec):
            _check_typed_rates(self.formula, task)
        split = self.split
        is_split_requested = "validation" in split.model_fields_set or split.group or split.time
        is_typed = task.is_typed if task.kind == "ode" else self.is_formula_only
        if is_typed and not is_split_requested:
            split = split.model_copy(update={"validation": 0.0})  # There is no model to select.
        if isinstance(task, TableTask):
            split = _resolve_grouping(split, task, profile)
        split.check_folds(profile)
        return self.model_copy(update={"task": task, "split": split, "network": network})

    def count_given_parameters(self, profile: Profile, parent_parameters: int = 0) -> int:
        """Return the parameter count of the specified network, or else `parent_parameters`."""
        if self.network and self.network.layers:
            return self.network.count_parameters(*self.task.get_network_shape(profile)).parameters
        return parent_parameters

    @property
    def requires_dataset(self) -> bool:
        """False for a PDE, whose equations and conditions can determine it."""
        return not isinstance(self.task, PdeTask)

    @property
    def is_formula_only(self) -> bool:
        """Whether every target of a table has a typed formula, and no network is requested."""
        is_typed = isinstance(self.formula, FormulaSpec) and self.formula.covers_targets(self.task)
        return is_typed and not (self.network or self.edits)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a resolved run reads."""
        return tuple(dict.fromkeys((*self.task.columns, *self._split_columns)))

    @property
    def _split_columns(self) -> tuple[str, ...]:
        test = self.split.test.column if isinstance(self.split.test, Marked) else None
        return tuple(name for name in (test, self.split.group, self.split.time) if name)


def _check_typed_rates(formula: FormulaSpec, task: OdeTask) -> None:
    if formula.expressions and (task.per_series or task.build_bolus_factors()):
        raise InputError(
            "invalid_task",
            'With "per_series" or an event\'s "factor", give the rates in "known", and leave '
            '"formula.expressions" out.',
        )


def _resolve_grouping(split: SplitSpec, task: TableTask, profile: Profile) -> SplitSpec:
    """Record the default grouping in `split`, so that a stored split can be recomputed."""
    if split.group or split.time or split.auto_group is False:
        return split
    group = find_subject_column(profile, excluded=task.target_names)
    return split.model_copy(update={"auto_group": True, "group": group})
