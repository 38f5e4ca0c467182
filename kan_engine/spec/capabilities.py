"""Optional protocols of a task spec. Shared code tests for these, and not for a task's class."""

from typing import ClassVar, Protocol, runtime_checkable

from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.training import SplitSpec, TrainingSpec


@runtime_checkable
class ChecksSettings(Protocol):
    """A task to which some of a run's settings do not apply."""

    def check_settings(
        self, network: NetworkSpec | None, training: TrainingSpec, split: SplitSpec
    ) -> None:
        """Raise `InputError` for a setting that the task would ignore."""


@runtime_checkable
class HasFixedStructure(Protocol):
    """A task whose models can be trained further, but not edited."""

    structure_fields: ClassVar[tuple[str, ...]]
    """The fields that a run must share with its parent's task."""


@runtime_checkable
class SelectsOptimizer(Protocol):
    """A task with one default optimiser for networks of every size.

    A comparison leaves `"optimizer": "auto"` to it, and `"device": "auto"` does not count rows.
    """

    default_optimizer: ClassVar[str]
