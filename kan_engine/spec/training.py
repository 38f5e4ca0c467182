"""How a run is optimised, and which rows are held out."""

from collections import ChainMap
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from kan_engine.losses.registry import LOSSES
from kan_engine.spec.base import ColumnName, InputError, Seed, Spec, make_name_validator
from kan_engine.spec.columns import Profile
from kan_engine.spec.network import Grid

MAX_SECONDS = 7 * 24 * 3600
MAX_FOLDS = 100
LM_MAX_STEP_COST = 2e11
"""Multiplications in one step, above which Adam gets further in the same time."""
LM_MAX_EQUATIONS = 12_000
LM_MAX_JACOBIAN = 250_000_000

OptimizerName = Literal["lm", "lbfgs", "adam"]
_LOSS_NAMES = ChainMap[str, Any](LOSSES, {"auto": None})
LossName = Annotated[
    str,
    make_name_validator(_LOSS_NAMES, "losses"),
    Field(json_schema_extra={"enum": [*_LOSS_NAMES]}),
]


class TrainingSpec(Spec):
    """The optimiser and its budget. What is left out is chosen from the size of the job."""

    optimizer: Literal["auto"] | OptimizerName = "auto"
    loss: LossName = "auto"
    """The loss of each residual. `auto` is squared error, or Cauchy if the data has outliers."""
    max_steps: Annotated[int, Field(ge=1, le=100_000_000)] | None = None
    """Over all stages of the run."""
    max_seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS)] | None = None
    patience: Annotated[int, Field(ge=0, le=100_000_000)] | None = None
    """Stop after this many steps without a better held-out error; 0 never stops early."""
    learning_rate: Annotated[float, Field(gt=0, le=10)] | None = None
    """Adam's. A given rate stays constant; the default one decays."""
    batch_size: Annotated[int, Field(ge=1, le=100_000_000)] | None = None
    """Adam's."""
    grids: tuple[Grid, ...] = Field(default=(), max_length=16)
    """Finer grids to extend to in turn. A step that hurts held-out error is undone."""
    polish: bool = True
    """After scoring, train on the validation rows too. Test rows are never trained on."""
    max_members: Annotated[int, Field(ge=1, le=100)] | None = None
    """The most networks to average, when no network is given. 1 asks for a single network."""
    max_parameters: Annotated[int, Field(ge=1)] | None = None
    """A cap on the whole model, when no network is given."""
    max_centers: Annotated[int, Field(ge=0, le=100_000)] | None = None
    """Allows a table model a local correction, which stores up to this many training rows."""
    dtype: Literal["float32", "float64"] | None = None
    """Default: float32 where Adam trains on a table, else float64."""
    gradient: Literal["auto", "forward", "backprop", "adjoint"] = "auto"
    """How Adam and L-BFGS differentiate an ODE's path."""

    def select_optimizer(self, weight_count: int, residual_count: int) -> OptimizerName:
        """The one asked for. Otherwise LM wherever its equations are small, and Adam beyond."""
        equation_count = min(weight_count, residual_count)
        dual_too_large = (
            residual_count < weight_count and weight_count * residual_count > LM_MAX_JACOBIAN
        )
        fits_in_memory = equation_count <= LM_MAX_EQUATIONS and not dual_too_large
        if self.optimizer == "auto":
            is_cheap = (
                fits_in_memory
                and equation_count * weight_count * residual_count <= LM_MAX_STEP_COST
            )
            return "lm" if is_cheap and not (self.learning_rate or self.batch_size) else "adam"
        if self.optimizer == "lm" and not fits_in_memory:
            raise InputError(
                "too_large_for_lm",
                f"Levenberg-Marquardt cannot hold {weight_count:,} parameters against "
                f'{residual_count:,} values in memory. Set "optimizer" to "adam" or "lbfgs", or '
                "use a smaller network.",
            )
        return self.optimizer


class Marked(Spec):
    """The rows in which a column has a value, such as `split` = `test`."""

    column: ColumnName
    value: Annotated[str, Field(max_length=500)] | float


class SplitSpec(Spec):
    """Which rows are kept from the optimiser."""

    validation: float = Field(default=0.2, ge=0, le=0.9)
    """The share of the rows outside `test` that guides early stopping and choices."""
    test: Annotated[float, Field(gt=0, le=0.9)] | Marked | None = None
    """Rows that only score the model: a share, or the rows marked in a column."""
    group: ColumnName | None = None
    """Keep rows that share this column's value on one side."""
    time: ColumnName | None = None
    """Hold out the latest rows by this column."""
    seed: Seed = 0
    """Apart from the run's seed, so that runs with different seeds share a split."""
    auto_group: bool | None = None
    """Without `group` or `time`, keep a table's duplicate rows on one side, and group by a repeated
    column named like `subject` or `patient`. A new run replaces null by true."""
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    """Cross-validate on the rows outside `test`. The delivered model is fitted on all of them."""

    def check_folds(self, profile: Profile) -> None:
        """Raise `InputError` if the dataset has fewer rows or groups than `folds`."""
        self.check_fold_count(profile.rows, "row(s)")
        if self.group and (column := profile.get_column(self.group)).distinct is not None:
            group_count = column.distinct + bool(column.missing)
            self.check_fold_count(group_count, f"value(s) of {self.group!r}")

    def check_fold_count(self, count: int, description: str) -> None:
        """Raise `InputError` if `count` units, which `description` names, cannot fill `folds`."""
        if self.folds and count < self.folds:
            raise InputError(
                "too_many_folds",
                f'"split.folds" is {self.folds}, but the data has {count} {description}. Use '
                "fewer folds.",
            )

    def freeze_defaults(self) -> Self:
        """Return a stored run's split as it was applied: there, a null `auto_group` is false."""
        return self.model_copy(update={"auto_group": bool(self.auto_group)})
