"""The network spec, and the shapes and parameter counts that it has for given data."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from kan_engine.spec.base import InputError, Spec, make_name_validator

MAX_PARAMETERS = 10_000_000
MAX_WIDTH = 10_000
MAX_LAYERS = 16
MAX_GRID = 1_000
MAX_PATCH_VALUES = 10_000_000
"""The most values that the patches of one row may hold in one layer."""

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Grid = Annotated[int, Field(ge=2, le=MAX_GRID)]
Normalizer = Literal["tanh", "softsign", "none"]
Activation = Literal["tanh", "silu", "relu", "none"]


class BasisKind(NamedTuple):
    """The properties of a basis that are needed without importing torch."""

    size_fields: tuple[str, ...]
    """The `NetworkSpec` fields whose sum is the number of basis functions."""
    default_normalizer: Normalizer
    """The normaliser used when the spec has none."""


BASES = {
    "rbf": BasisKind(("grid",), "tanh"),
    "bspline": BasisKind(("grid", "degree"), "none"),
}

BasisName = Annotated[
    str, make_name_validator(BASES, "bases"), Field(json_schema_extra={"enum": [*BASES]})
]


class AddSpec(Spec):
    """AddKAN: each node is the sum of its edges."""

    kind: Literal["add"] = "add"
    width: Width | None = None


class MultSpec(Spec):
    """MultKAN: the first `additive` nodes are sums, the rest are products of `order` sums."""

    kind: Literal["mult"] = "mult"
    width: Width | None = None
    additive: Annotated[int, Field(ge=0)] | None = None
    """Default: half of the width, rounded down."""
    order: int = Field(default=2, ge=1, le=32)


class LeanSpec(Spec):
    """LeanKAN: each node multiplies its first `multiplied` edges and adds the rest."""

    kind: Literal["lean"] = "lean"
    width: Width | None = None
    multiplied: Annotated[int, Field(ge=0)] | None = None
    """Default: half of the layer's inputs, rounded up."""


class DenseSpec(Spec):
    """A perceptron layer with biases, as the baseline."""

    kind: Literal["dense"] = "dense"
    width: Width | None = None
    activation: Activation | None = None
    """Default: tanh, or none in the last layer."""


class ConvSpec(Spec):
    """One layer, the filter, applied to every patch of a spectrum or image. There is no padding."""

    kind: Literal["conv"] = "conv"
    width: Width | None = None
    """The number of channels."""
    kernel: Width = 3
    """The length of a patch along each axis."""
    stride: Width = 1
    filter: Literal["add", "mult", "lean", "dense"] = "add"
    """The kind of the filter, which has that kind's defaults."""
    pool: bool | None = None
    """Average each channel over its positions. Default: only in the last layer."""


LayerSpec = Annotated[
    AddSpec | MultSpec | LeanSpec | DenseSpec | ConvSpec, Field(discriminator="kind")
]
_FILTER_SPECS = {"add": AddSpec, "mult": MultSpec, "lean": LeanSpec, "dense": DenseSpec}


class PatchLayout(NamedTuple):
    """Where a convolution reads. Its input is flattened from (*input_shape, channel_count)."""

    input_shape: tuple[int, ...]
    channel_count: int
    kernel: int
    stride: int

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple((length - self.kernel) // self.stride + 1 for length in self.input_shape)

    @property
    def patch_size(self) -> int:
        return self.kernel ** len(self.input_shape) * self.channel_count


class LayerLayout(NamedTuple):
    """A layer with its defaults set, and the shape that it has in its network."""

    spec: LayerSpec
    edge_spec: LayerSpec
    """The layer that has the edges: a convolution's filter, or else `spec`."""
    input_count: int
    output_count: int
    patches: PatchLayout | None = None


class LayerCount(Spec):
    """The size of one layer."""

    kind: str
    inputs: int
    width: int
    edges: int
    activations: int
    """Nonlinear functions: one per edge in a KAN layer, one per node in a dense layer."""
    parameters: int


class ParameterCount(Spec):
    """A network's size. Only trainable parameters are counted."""

    parameters: int
    edges: int
    activations: int
    layers: tuple[LayerCount, ...]
    convention: str


class NetworkSpec(Spec):
    """A basis and a list of layers. The data gives the inputs and the last layer's width."""

    basis: BasisName = "rbf"
    grid: Grid = 5
    """Centres of the RBF basis, or intervals of the B-spline basis."""
    degree: int = Field(default=3, ge=1, le=7)
    """The degree of the B-splines."""
    spread: float = Field(default=1.0, ge=0.1, le=10)
    """The standard deviation of each RBF, in centre spacings."""
    normalizer: Normalizer | None = None
    """Maps an edge's input into the grid. Default: tanh for RBF, none for B-splines. With none,
    the grid follows the range of the inputs that the edge sees."""
    layers: tuple[LayerSpec, ...] = Field(default=(), max_length=MAX_LAYERS)
    """Leave empty to have them chosen from the data."""
    input_shape: Annotated[tuple[Width, ...], Field(min_length=1, max_length=2)] | None = None
    """Arranges the input columns, in order, as [length] or [height, width] for `conv` layers."""

    @model_validator(mode="after")
    def _check_hidden_widths(self) -> Self:
        for layer_number, layer in enumerate(self.layers[:-1], start=1):
            if layer.width is None:
                raise ValueError(
                    f'Layer {layer_number} needs a "width"; only the last may leave it out.'
                )
        return self

    @property
    def has_convolutions(self) -> bool:
        return any(isinstance(layer, ConvSpec) for layer in self.layers)

    @property
    def basis_size(self) -> int:
        return sum(getattr(self, field) for field in BASES[self.basis].size_fields)

    @property
    def edge_parameters(self) -> int:
        """The basis's coefficients and the SiLU weight."""
        return self.basis_size + 1

    def resolve_defaults(self, inputs: int, outputs: int) -> "NetworkSpec":
        """Return the spec with defaults set, or raise `InputError` if it cannot fit the data."""
        layers = tuple(layout.spec for layout in self.lay_out_layers(inputs, outputs))
        normalizer = self.normalizer or BASES[self.basis].default_normalizer
        return self.model_copy(update={"layers": layers, "normalizer": normalizer})

    def lay_out_layers(self, inputs: int, outputs: int) -> list[LayerLayout]:
        """Return each layer's shape, or raise `InputError` if the network cannot fit the data."""
        if not self.layers:
            raise InputError("invalid_network", 'The network has no "layers". Give at least one.')
        if self.layers[-1].width not in (None, outputs):
            raise InputError(
                "invalid_network",
                f"The last layer has width {self.layers[-1].width}, but the data gives {outputs} "
                f'output(s). Leave its "width" out, or add a layer after it.',
            )
        if self.input_shape and math.prod(self.input_shape) != inputs:
            raise InputError(
                "invalid_network",
                f'"input_shape" {list(self.input_shape)} has {math.prod(self.input_shape):,} '
                f'values, but the data gives {inputs:,} inputs. Change it, or name the "inputs".',
            )
        layouts: list[LayerLayout] = []
        shape = self.input_shape
        for number, layer in enumerate(self.layers, start=1):
            width, is_last = layer.width or outputs, number == len(self.layers)
            if isinstance(layer, ConvSpec):
                layout = _lay_out_convolution(layer, number, shape, inputs, width, is_last)
            else:
                resolved = _resolve_layer(layer, number, inputs, width, is_last)
                layout = LayerLayout(resolved, resolved, inputs, width)
            is_spatial = isinstance(layout.spec, ConvSpec) and not layout.spec.pool
            shape = layout.patches.output_shape if layout.patches and is_spatial else None
            inputs = layout.output_count
            layouts.append(layout)
        return layouts

    def count_parameters(self, inputs: int, outputs: int) -> ParameterCount:
        """Count parameters without building anything. A filter is counted once."""
        layers = [self._count_layer(layout) for layout in self.lay_out_layers(inputs, outputs)]
        formula = " + ".join((*BASES[self.basis].size_fields, "1"))
        return ParameterCount(
            parameters=sum(layer.parameters for layer in layers),
            edges=sum(layer.edges for layer in layers),
            activations=sum(layer.activations for layer in layers),
            layers=tuple(layers),
            convention=f"An edge has {formula} = {self.edge_parameters} parameters: its basis "
            "coefficients, with their scale folded in, and one SiLU weight. A dense layer has "
            "one weight an edge and one bias a node.",
        )

    def check_size(self, inputs: int, outputs: int) -> None:
        """Raise `InputError` if the network does not fit the data or exceeds `MAX_PARAMETERS`."""
        parameters = self.count_parameters(inputs, outputs).parameters
        if parameters > MAX_PARAMETERS:
            raise InputError(
                "network_too_large",
                f"The network has {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
                'Narrow its layers or lower "grid".',
            )

    def _count_layer(self, layout: LayerLayout) -> LayerCount:
        layer, width = layout.edge_spec, layout.edge_spec.width or 0
        input_count = layout.patches.patch_size if layout.patches else layout.input_count
        edges = input_count * count_sums(layer)
        activations, parameters = edges, edges * self.edge_parameters
        if isinstance(layer, DenseSpec):
            activations, parameters = (0 if layer.activation == "none" else width), edges + width
        return LayerCount(
            kind=layout.spec.kind,
            inputs=input_count,
            width=width,
            edges=edges,
            activations=activations,
            parameters=parameters,
        )


def count_sums(layer: LayerSpec) -> int:
    """Return the number of outgoing edges per input of a resolved layer."""
    width = layer.width or 0
    if isinstance(layer, MultSpec):
        additive = layer.additive or 0
        return additive + layer.order * (width - additive)
    return width


def _lay_out_convolution(
    layer: ConvSpec,
    number: int,
    shape: tuple[int, ...] | None,
    input_count: int,
    width: int,
    is_last: bool,
) -> LayerLayout:
    def make_error(cause: str) -> InputError:
        return InputError("invalid_network", f"Layer {number} is a convolution, but {cause}.")

    if shape is None:
        raise make_error(
            'the network has no "input_shape". Give [length] or [height, width]'
            if number == 1
            else f"layer {number - 1} keeps no positions. Put convolutions first, and pool last"
        )
    if layer.kernel > min(shape):
        raise make_error(f'its "kernel" of {layer.kernel} exceeds its input, {list(shape)}')
    if is_last and layer.pool is False:
        raise make_error('the last layer gives one value for each output. Leave "pool" out')
    patches = PatchLayout(shape, input_count // math.prod(shape), layer.kernel, layer.stride)
    position_count = math.prod(patches.output_shape)
    if (value_count := position_count * max(patches.patch_size, width)) > MAX_PATCH_VALUES:
        raise make_error(
            f"its patches hold {value_count:,} values a row, and the limit is "
            f'{MAX_PATCH_VALUES:,}. Raise "stride"'
        )
    is_pooled = is_last or bool(layer.pool)
    return LayerLayout(
        layer.model_copy(update={"width": width, "pool": is_pooled}),
        _resolve_layer(_FILTER_SPECS[layer.filter](), number, patches.patch_size, width, is_last),
        input_count,
        width if is_pooled else width * position_count,
        patches,
    )


def _resolve_layer(
    layer: LayerSpec, layer_number: int, input_count: int, width: int, is_last: bool
) -> LayerSpec:
    defaults: dict[str, object] = {"width": width}
    match layer:
        case LeanSpec(multiplied=None):
            defaults["multiplied"] = (input_count + 1) // 2
        case LeanSpec(multiplied=int(multiplied)) if multiplied > input_count:
            remedy = f" or widen layer {layer_number - 1}" if layer_number > 1 else ""
            raise InputError(
                "invalid_network",
                f"Layer {layer_number} multiplies {multiplied} inputs but has only {input_count}. "
                f'Lower "multiplied"{remedy}.',
            )
        case MultSpec(additive=None):
            defaults["additive"] = width // 2
        case MultSpec(additive=int(additive)) if additive > width:
            raise InputError(
                "invalid_network",
                f"Layer {layer_number} has {additive} additive nodes but a width of only {width}. "
                'Lower "additive".',
            )
        case DenseSpec(activation=None):
            defaults["activation"] = "none" if is_last else "tanh"
    return layer.model_copy(update=defaults)
