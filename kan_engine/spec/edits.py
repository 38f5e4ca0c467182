"""Edits of a stored network, which a run applies in order to create a new model.

Layers are numbered from 1 and nodes from 0. All edits use the indices of the parent's edge listing,
regardless of what earlier edits removed or added.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.card import ModelCard
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.spec.formula import FunctionName
from kan_engine.spec.network import MAX_WIDTH, Grid, MultSpec, NetworkSpec, Width, count_sums

MAX_EDITS = 1_000
MAX_EDGES = 20_000
"""Bounds memory, since editing evaluates every edge on a few thousand rows at once."""

Functions = Annotated[tuple[FunctionName, ...], Field(min_length=1, max_length=100)]
LayerNumber = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Steps = Annotated[int, Field(ge=1, le=100_000_000)]


class Sparsify(Spec):
    """Train with `strength * (l1 * sum |Phi| + entropy * sum S)` added to the scaled error."""

    kind: Literal["sparsify"] = "sparsify"
    strength: Annotated[float, Field(gt=0, le=10)] | None = None
    """Default: from 0.003 on exact data to 0.01 on noisy data."""
    l1: float = Field(default=1.0, ge=0, le=1000)
    entropy: float = Field(default=2.0, ge=0, le=1000)
    steps: Steps | None = None


class Prune(Spec):
    """Remove parts below an importance threshold and retrain. Reverted if the error rises."""

    kind: Literal["prune"] = "prune"
    threshold: float = Field(default=1e-2, gt=0, le=1)
    parts: tuple[Literal["edges", "nodes", "inputs"], ...] = Field(
        default=("edges", "nodes", "inputs"), min_length=1, max_length=3
    )
    tolerance: float = Field(default=0.1, ge=0, le=1e6)
    """The fraction by which the held-out error may increase."""


class Symbolify(Spec):
    """Fix each learned edge to its best match, best matches first, with refits in between."""

    kind: Literal["symbolify"] = "symbolify"
    functions: Functions | None = None
    """Default: the whole library."""
    min_r2: float = Field(default=0.95, ge=0, le=1)
    """An edge that no function matches this well stays learned."""


class EdgeEdit(Spec):
    """An edit of the edge from a layer's input `source` to its sum `target`."""

    layer: LayerNumber
    source: Index
    target: Index


class FixEdge(EdgeEdit):
    """Replace an edge by `c f(a x + b) + d`, fitted to its curve."""

    kind: Literal["fix_edge"] = "fix_edge"
    function: FunctionName


class FreeEdge(EdgeEdit):
    """Make a fixed or removed edge learned again."""

    kind: Literal["free_edge"] = "free_edge"


class RemoveEdge(EdgeEdit):
    """Remove an edge, and fold its mean into the remaining edges."""

    kind: Literal["remove_edge"] = "remove_edge"


class RemoveNode(Spec):
    """Remove a node of a hidden layer, and its edges."""

    kind: Literal["remove_node"] = "remove_node"
    layer: LayerNumber
    node: Index


class RemoveInput(Spec):
    """Remove every edge that reads a column."""

    kind: Literal["remove_input"] = "remove_input"
    column: ColumnName


class Widen(Spec):
    """Add nodes to a hidden layer. They have no effect until it is retrained."""

    kind: Literal["widen"] = "widen"
    layer: LayerNumber
    nodes: Width = 1
    products: bool = False
    """Add product nodes, which only a MultKAN layer has."""


class ExtendGrid(Spec):
    """Refit the learned curves on a grid of another size."""

    kind: Literal["extend_grid"] = "extend_grid"
    grid: Grid


class Retrain(Spec):
    """Train every weight and constant together."""

    kind: Literal["retrain"] = "retrain"
    steps: Steps | None = None
    """The maximum number of optimiser steps."""


Edit = Annotated[
    Sparsify
    | Prune
    | Symbolify
    | FixEdge
    | FreeEdge
    | RemoveEdge
    | RemoveNode
    | RemoveInput
    | Widen
    | ExtendGrid
    | Retrain,
    Field(discriminator="kind"),
]


def check_edits(edits: Sequence[Edit], parent: ModelCard | None) -> None:
    """Raise `InputError` if the parent's card shows that one of `edits` cannot be applied."""
    if not edits:
        return
    if parent is None:
        raise _make_invalid_edit_error('Edits need a model. Give its id as "parent_model_id".')
    if parent.network is None:
        raise _make_invalid_edit_error(
            "The parent is a formula, which has no edges. Edit its run's network model."
        )
    if parent.network.has_convolutions:
        raise _make_invalid_edit_error(
            'The parent has convolutions, which cannot be edited. Leave "edits" out to train it.'
        )
    if not is_editable(parent.network):
        raise _make_invalid_edit_error(
            'The parent is a perceptron, with no curves. Leave "edits" out to train it.'
        )
    edited_spec = parent.network
    for edit_number, edit in enumerate(edits, start=1):
        if message := _find_edit_error(edit, parent, parent.network):
            raise make_edit_error(edit_number, edit, message)
        edited_spec = _apply_size_change(edited_spec, edit)
        if max(layer.width or 0 for layer in edited_spec.layers) > MAX_WIDTH:
            raise make_edit_error(
                edit_number, edit, f"makes a layer wider than the limit of {MAX_WIDTH:,}"
            )
    shape = parent.network_inputs, edited_spec.layers[-1].width or 0
    edited_spec.check_size(*shape)
    if (edge_count := edited_spec.count_parameters(*shape).edges) > MAX_EDGES:
        raise _make_invalid_edit_error(
            f"The network would have {edge_count:,} edges, and edits take {MAX_EDGES:,}."
        )


def is_editable(network: NetworkSpec) -> bool:
    """Return whether no dense layer has an activation, so that all dense edges are linear."""
    return all(getattr(layer, "activation", "none") == "none" for layer in network.layers)


def make_edit_error(edit_number: int, edit: Edit, message: str) -> InputError:
    return _make_invalid_edit_error(f"Edit {edit_number} ({edit.kind}) {message}.")


def _make_invalid_edit_error(detail: str) -> InputError:
    return InputError("invalid_edit", detail)


def _find_edit_error(edit: Edit, parent: ModelCard, network: NetworkSpec) -> str | None:
    if isinstance(edit, RemoveInput):
        input_names = tuple(column.name for column in parent.columns if column.role == "input")
        input_names = (
            parent.task.network_inputs if isinstance(parent.task, OdeTask) else input_names
        )
        message = f"names {edit.column!r}, but the network reads {format_names(input_names)}"
        return None if edit.column in input_names else message
    if not isinstance(edit, EdgeEdit | RemoveNode | Widen):
        return None
    if edit.layer > len(network.layers):
        return f"names layer {edit.layer}, but the network has {len(network.layers)}"
    layer = network.layers[edit.layer - 1]
    if isinstance(edit, EdgeEdit):
        previous_width = network.layers[edit.layer - 2].width if edit.layer > 1 else None
        source_count = previous_width or parent.network_inputs
        return _check_index("source", edit.source, source_count) or _check_index(
            "target", edit.target, count_sums(layer)
        )
    if edit.layer == len(network.layers):
        return f"names layer {edit.layer}, whose nodes are the outputs. Choose a hidden layer"
    if isinstance(edit, RemoveNode):
        return _check_index("node", edit.node, layer.width or 0)
    if edit.products and not isinstance(layer, MultSpec):
        return f'asks for "products" in layer {edit.layer}, but only a "mult" layer has them'
    return None


def _check_index(field: str, index: int, count: int) -> str | None:
    return None if index < count else f'has "{field}" {index}, but that layer has 0 to {count - 1}'


def _apply_size_change(network: NetworkSpec, edit: Edit) -> NetworkSpec:
    """Return an upper bound on the network's size after `edit`."""
    if isinstance(edit, ExtendGrid):
        return network.model_copy(update={"grid": max(edit.grid, network.grid)})
    if not isinstance(edit, Widen):
        return network
    layers = list(network.layers)
    layer = layers[edit.layer - 1]
    layers[edit.layer - 1] = layer.model_copy(update={"width": (layer.width or 0) + edit.nodes})
    return network.model_copy(update={"layers": tuple(layers)})
