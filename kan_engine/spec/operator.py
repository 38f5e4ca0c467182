"""The operator task (DeepOKAN), and the part of a model's card that describes it."""

from collections import Counter
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.columns import Profile
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.training import SplitSpec, TrainingSpec

MAX_COMPONENTS = 256
GIVEN_NETWORK_COMPONENTS = 24
"""The default component count beside a given network, whose size must not depend on the data."""

ComponentCount = Annotated[int, Field(ge=1, le=MAX_COMPONENTS)]


class OperatorTask(Spec):
    """Learn a map from input functions to output functions, with a row for each sample and point.

    The run's `network` is the branch network.
    """

    structure_fields: ClassVar[tuple[str, ...]] = (
        "sample", "coordinates", "functions", "inputs", "targets",
        "input_components", "output_components", "trunk",
    )  # fmt: skip
    default_optimizer: ClassVar[str] = "soap"

    kind: Literal["operator"] = "operator"
    sample: ColumnName
    """Rows that share this column's value are one sample."""
    coordinates: tuple[ColumnName, ...] = Field(min_length=1, max_length=2)
    functions: tuple[ColumnName, ...] = Field(default=(), max_length=16)
    """The input functions' values. A blank cell means that the function is not sampled there."""
    inputs: tuple[ColumnName, ...] = Field(default=(), max_length=64)
    """Scalar parameters, with one value for each sample."""
    targets: tuple[ColumnName, ...] = Field(min_length=1, max_length=16)
    input_components: ComponentCount | None = None
    """The number of principal components of `functions` that the branch reads."""
    output_components: ComponentCount | None = None
    """The number of basis functions that the trunk gives and the branch weights."""
    trunk: NetworkSpec | None = None
    """Default: a B-spline KAN that is fitted to the targets' principal components."""
    augment: bool = True
    """Also train on translated and reflected samples, if held-out samples show such symmetries."""

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if not (self.functions or self.inputs):
            raise ValueError('An operator needs "functions", "inputs" or both.')
        name, count = Counter(self.columns).most_common(1)[0]
        if count > 1:
            raise ValueError(f"Column {name!r} is named {count} times. Give each column one role.")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.sample, *self.coordinates, *self.functions, *self.inputs, *self.targets)

    def resolve_columns(self, profile: Profile, reserved: frozenset[str] = frozenset()) -> Self:
        sample_count = profile.get_column(self.sample).distinct
        if sample_count is not None and sample_count < 2:
            raise InputError(
                "too_few_samples",
                f"Column {self.sample!r} has {sample_count} distinct value(s), and an operator "
                "needs at least 2 samples. To fit one function, use a regression.",
            )
        for name in self.columns[1:]:
            profile.get_number_column(name)
        for name in self.coordinates:
            if profile.get_column(name).distinct == 1:
                raise InputError(
                    "constant_coordinate",
                    f'Column {name!r} has one value. Remove it from "coordinates".',
                )
        if self.trunk:
            output_count = self.get_network_shape(profile)[1] * len(self.targets)
            try:
                self.trunk.check_size(len(self.coordinates), output_count)
            except InputError as error:
                raise InputError(error.code, f'In "trunk": {error.detail}') from None
        return self

    def check_settings(
        self, network: NetworkSpec | None, training: TrainingSpec, split: SplitSpec
    ) -> None:
        is_given = {
            "training.loss": training.loss not in ("auto", "squared"),
            "training.grids": training.grids,
            "training.max_parameters": training.max_parameters,
        }
        if name := next((name for name, value in is_given.items() if value), None):
            detail = f'"{name}" does not apply to an operator. Leave it out.'
            raise InputError("unsupported_setting", detail)

    def get_network_shape(self, profile: Profile) -> tuple[int, int]:
        """Return the input and output counts of a given branch network."""
        component_count = self.input_components or GIVEN_NETWORK_COMPONENTS
        return (
            (component_count if self.functions else 0) + len(self.inputs),
            self.output_components or GIVEN_NETWORK_COMPONENTS,
        )


class OperatorSummary(Spec):
    """The parts of an operator model, and its error over whole samples."""

    samples: int
    sensors: dict[str, int]
    """The number of points at which the branch reads each input function."""
    transforms: dict[str, str]
    """The transform, such as `log`, of each column that has one."""
    input_components: int
    output_components: int
    is_linear: bool
    """Whether the branch is a linear map alone, since no network improved on it."""
    symmetries: tuple[str, ...]
    """Those that the training samples were augmented with."""
    trunk: NetworkSpec
    trunk_parameters: int
    relative_error: dict[str, float | None]
    """Each target's mean relative L2 error over the held-out samples. Null if there are none."""
