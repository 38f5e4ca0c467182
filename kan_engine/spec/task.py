"""The interface of a task spec, and the union of those that a run accepts."""

from typing import Annotated, Any, Protocol, Self, Union, get_args

from pydantic import Discriminator, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema

from kan_engine.spec.base import Spec
from kan_engine.spec.columns import Profile
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.operator import OperatorTask
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.tables import ClassificationTask, RegressionTask


class TaskSpec(Protocol):
    """A `Spec` with a literal `kind`. It reads only the profile, so the API can validate it."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a resolved task reads."""

    def resolve_columns(self, profile: Profile, reserved: frozenset[str] = frozenset()) -> Self:
        """Check the columns, and fill in default ones from those that are not `reserved`."""

    def get_network_shape(self, profile: Profile) -> tuple[int, int]:
        """Return the input and output counts of a resolved task's network."""


def get_task_kind(spec_class: type[Spec]) -> str:
    return get_args(spec_class.model_fields["kind"].annotation)[0]


_BuiltInTask = RegressionTask | ClassificationTask | OdeTask | PdeTask | OperatorTask

TASK_SPECS: dict[str, type[Spec]] = {get_task_kind(each): each for each in get_args(_BuiltInTask)}
"""The built-in specs, which the service validates without torch. `register_task` adds others."""


def _build_union_schema(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    union: Any = Union[*TASK_SPECS.values()]
    return handler.generate_schema(Annotated[union, Discriminator("kind")])


Task = Annotated[_BuiltInTask, GetPydanticSchema(_build_union_schema)]
