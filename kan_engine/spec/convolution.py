"""The columns that `input_shape` arranges, and the default convolutional network for them."""

import math

from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Profile
from kan_engine.spec.network import AddSpec, ConvSpec, NetworkSpec
from kan_engine.spec.tables import CONSTANT_REASON, TableTask, needs_missing_flag

MAX_FINAL_POSITIONS = 16
MAX_DEFAULT_CONVOLUTIONS = 6


def resolve_arranged_inputs[Task](
    task: Task, network: NetworkSpec, profile: Profile
) -> tuple[Task, NetworkSpec]:
    """Return a resolved task with one input for each position, and the network with its layers."""
    if not isinstance(task, TableTask):
        raise InputError(
            "invalid_network", '"input_shape" applies to regression and classification only.'
        )
    assert network.input_shape
    # A pixel that never changes still has a position.
    constants = {name for name, reason in task.skipped.items() if reason == CONSTANT_REASON}
    constants = {name for name in constants if profile.get_column(name).type == "number"}
    inputs = task.inputs or ()
    if constants and len(inputs) < math.prod(network.input_shape):
        names = constants.union(inputs)
        inputs = tuple(column.name for column in profile.columns if column.name in names)
    for column in map(profile.get_column, inputs):
        if column.type != "number" or needs_missing_flag(column, profile.rows):
            fault = f"is blank in {column.missing:,} rows"
            fault = fault if column.type == "number" else f"is a {column.type} column"
            raise InputError(
                "invalid_network",
                f'"input_shape" arranges measured numbers, but the input {column.name!r} {fault}. '
                'Add it to "exclude", or name the "inputs".',
            )
    skipped = {name: reason for name, reason in task.skipped.items() if name not in set(inputs)}
    layers = network.layers or (*_choose_convolutions(network.input_shape), AddSpec())
    return (
        task.model_copy(update={"inputs": inputs, "skipped": skipped}),
        network.model_copy(update={"layers": layers}),
    )


def _choose_convolutions(shape: tuple[int, ...]) -> list[ConvSpec]:
    """Halve each axis until few positions remain."""
    kernel, widths = (7, (3, 4)) if len(shape) == 1 else (3, (6, 8))
    layers: list[ConvSpec] = []
    while (
        math.prod(shape) > MAX_FINAL_POSITIONS
        and min(shape) >= kernel
        and len(layers) < MAX_DEFAULT_CONVOLUTIONS
    ):
        stride = 1 if len(shape) == 2 and max(shape) <= 12 and not layers else 2
        layers.append(ConvSpec(width=widths[bool(layers)], kernel=kernel, stride=stride))
        shape = tuple((length - kernel) // stride + 1 for length in shape)
    return layers
