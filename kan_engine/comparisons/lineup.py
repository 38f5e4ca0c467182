"""The networks of a comparison, and their runs under identical settings."""

from bisect import bisect_left
from functools import partial
from itertools import product

from kan_engine.spec.base import InputError
from kan_engine.spec.capabilities import SelectsOptimizer
from kan_engine.spec.columns import Profile
from kan_engine.spec.comparison import ComparisonSpec, Kind, LineupSpec
from kan_engine.spec.convolution import resolve_arranged_inputs
from kan_engine.spec.network import (
    MAX_WIDTH,
    AddSpec,
    DenseSpec,
    LayerSpec,
    LeanSpec,
    MultSpec,
    NetworkSpec,
)
from kan_engine.spec.run import RunSpec

KIND_NAMES = {
    "add": "AddKAN",
    "mult": "MultKAN",
    "lean": "LeanKAN",
    "dense": "MLP",
    "conv": "ConvKAN",
    "mixed": "Mixed",
}


def plan_runs(spec: ComparisonSpec, profile: Profile) -> list[list[RunSpec]]:
    """Return one run per network and seed. All share the split, optimiser and budget."""
    shared_names = RunSpec.model_fields.keys() & ComparisonSpec.model_fields.keys()
    shared_fields = {name: getattr(spec, name) for name in shared_names - {"training", "seed"}}
    networks = tuple(spec.networks or ())
    if arranged := next((network for network in networks if network.input_shape), None):
        # `input_shape` keeps constant columns, and every network must read the same ones.
        task = RunSpec(**shared_fields, network=arranged).resolve_columns(profile).task
        shared_fields["task"] = task
        networks = tuple(
            resolve_arranged_inputs(task, each, profile)[1] if each.input_shape else each
            for each in networks
        )
    input_count, output_count = (
        RunSpec(**shared_fields).resolve_columns(profile).task.get_network_shape(profile)
    )
    networks = networks or build_lineup(spec.lineup or LineupSpec(), input_count, output_count)
    for number, network in enumerate(networks, start=1):
        try:
            network.check_size(input_count, output_count)
        except InputError as error:
            raise InputError(error.code, f"Network {number}: {error}") from None
    max_parameters = max(
        network.count_parameters(input_count, output_count).parameters for network in networks
    )
    training = spec.training
    if training.optimizer == "auto" and any(network.has_convolutions for network in networks):
        training = training.model_copy(update={"optimizer": "adam"})
    elif not isinstance(spec.task, SelectsOptimizer):
        optimizer = training.select_optimizer(max_parameters, profile.rows * output_count)
        training = training.model_copy(update={"optimizer": optimizer})
    seeds = range(spec.seed, spec.seed + spec.seeds) if isinstance(spec.seeds, int) else spec.seeds
    return [
        [
            RunSpec(**shared_fields, training=training, network=network, seed=seed)
            for seed in dict.fromkeys(seeds)
        ]
        for network in networks
    ]


def build_lineup(spec: LineupSpec, input_count: int, output_count: int) -> tuple[NetworkSpec, ...]:
    def count_parameters(kind: Kind, width: int, grid: int) -> int:
        return (
            build_two_layer_network(kind, width, spec, grid)
            .count_parameters(input_count, output_count)
            .parameters
        )

    def find_nearest_width(kind: Kind, parameters: int, grid: int) -> int:
        count_for_width = partial(count_parameters, kind, grid=grid)
        upper_width = bisect_left(range(1, MAX_WIDTH), parameters, key=count_for_width) + 1
        candidates = max(upper_width - 1, 1), upper_width
        return min(candidates, key=lambda width: abs(count_for_width(width) - parameters))

    networks = []
    for kind, grid in product(spec.kinds, spec.grids):
        widths = list(spec.widths)
        if spec.parameters or spec.match == "parameters" or kind == "dense":
            targets = spec.parameters or [count_parameters("add", width, grid) for width in widths]
            widths = [find_nearest_width(kind, target, grid) for target in targets]
        networks += [build_two_layer_network(kind, width, spec, grid) for width in widths]
    return tuple(dict.fromkeys(networks))


def build_two_layer_network(kind: Kind, width: int, spec: LineupSpec, grid: int) -> NetworkSpec:
    """Build a network with products in the first layer (MultKAN) or the last (LeanKAN)."""
    if kind == "dense":
        return NetworkSpec(layers=(DenseSpec(width=width), DenseSpec()))
    first_layer: LayerSpec = MultSpec(width=width) if kind == "mult" else AddSpec(width=width)
    last_layer: LayerSpec = LeanSpec() if kind == "lean" else AddSpec()
    return NetworkSpec(basis=spec.basis, grid=grid, layers=(first_layer, last_layer))


def get_network_kind(network: NetworkSpec | None) -> str:
    if network is None or not network.layers:
        return "auto"
    kinds = {layer.kind for layer in network.layers}
    if "dense" not in kinds:
        kinds = kinds - {"add"} or kinds
    return kinds.pop() if len(kinds) == 1 else "mixed"


def format_network_label(network: NetworkSpec | None, input_count: int, output_count: int) -> str:
    """Return a label such as `LeanKAN [2, 10, 2] rbf 5`."""
    if network is None or not network.layers:
        return "Automatic"
    kind = get_network_kind(network)
    widths = [input_count, *(layer.width or output_count for layer in network.layers)]
    basis = "" if kind == "dense" else f" {network.basis} {network.grid}"
    return f"{KIND_NAMES[kind]} {widths}{basis}"
