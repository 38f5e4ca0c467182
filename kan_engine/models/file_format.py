"""The model file format: every key, default and element order of its JSON document.

The literals in this module are the format. No key is derived from a Python name, so classes and
fields can be renamed freely. The card, the network spec and the split spec are stored as the API
serializes them. Readers raise `ValueError` or `LookupError` for a malformed document.

Format 2 only adds keys to format 1, so one reader opens both, and a key that format 1 lacks has a
default. Examples are "provenance", an ODE scaling's "transforms", and new fields of the card.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kan_engine.archive import State
from kan_engine.arrays import Array
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.decoding import ClassDecoding, Decoding, RegressionDecoding
from kan_engine.data.encoding import Feature
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.expressions.printing import to_text
from kan_engine.models.attribution import LayerAttribution
from kan_engine.models.provenance import FittedRows
from kan_engine.networks.edited_network import EditedLayer, EditedNetwork
from kan_engine.networks.ensemble import Ensemble
from kan_engine.networks.formula import Formula
from kan_engine.networks.function import Function
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.local_correction import CorrectionWeights, LaplaceKernel, LocalCorrection
from kan_engine.networks.network import Network, make_layers
from kan_engine.networks.vector_field import FieldLayout, VectorField
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.spec.card import ModelCard
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.parsing import assign_symbols, parse_expression
from kan_engine.spec.training import SplitSpec
from kan_engine.stats.intervals import ErrorBand
from kan_engine.stats.noise import NoiseModel

FORMAT_VERSION = 2

_SCALING_DEFAULTS: State = {
    "curve": "linear", "slope": 1.0, "offset": 0.0, "floor": 1e-300, "shift": 0.0, "scale": 1.0,
}  # fmt: skip
_FEATURE_DEFAULTS: State = {"category": None, "flags_missing": False, "fill": 0.0, "scaling": {}}
_LEAKAGE_MARKER = "An earlier model in this line trained on the validation rows"
"""In a file without the key "validation_leaked", a notice with this prefix sets the flag."""


class ModelDocument(NamedTuple):
    """The parts of a file that every kind of model has. The keys of `state` depend on `kind`."""

    kind: str
    card: ModelCard
    function: Function
    state: State
    attributions: Sequence[Sequence[LayerAttribution]]
    validation_leaked: bool
    provenance: tuple[FittedRows, ...]


def write_document(document: ModelDocument) -> State:
    return {
        "format": FORMAT_VERSION,
        "kind": document.kind,
        # A string, so that a column name cannot be mistaken for a tensor reference.
        "card": document.card.model_dump_json(),
        "function": write_function(document.function),
        "state": document.state,
        "surveys": [
            [[layer.quantiles, layer.edge_importance, layer.input_importance] for layer in layers]
            for layers in document.attributions
        ],
        "validation_leaked": document.validation_leaked,
        "provenance": [_write_fitted_rows(record) for record in document.provenance],
    }


def read_format_version(stored: State) -> int:
    return int(stored["format"])


def read_document(stored: State) -> ModelDocument:
    card = ModelCard.model_validate_json(stored["card"])
    attributions = [
        [LayerAttribution(quantiles=q, edge_importance=e, input_importance=s) for q, e, s in layers]
        for layers in stored["surveys"]
    ]
    has_marker = any(notice.startswith(_LEAKAGE_MARKER) for notice in card.notices)
    leaked = bool(stored.get("validation_leaked", has_marker))
    function = read_function(stored["function"])
    provenance = tuple(map(_read_fitted_rows, stored.get("provenance", ())))
    return ModelDocument(
        stored["kind"], card, function, stored["state"], attributions, leaked, provenance
    )


def _write_fitted_rows(record: FittedRows) -> State:
    return {
        "outputs": record.outputs,
        "inputs": record.inputs,
        "digest": record.digest,
        "sketch": record.sketch,
        "split": record.split.model_dump_json(),
        "unfitted_parts": record.unfitted_parts,
    }


def _read_fitted_rows(state: State) -> FittedRows:
    return FittedRows(
        outputs=tuple(state["outputs"]),
        inputs=tuple(state["inputs"]),
        digest=int(state["digest"]),
        sketch=tuple(map(int, state["sketch"])),
        split=SplitSpec.model_validate_json(state["split"]),
        unfitted_parts=tuple(state["unfitted_parts"]),
    )


def write_table_state(
    features: Sequence[Feature], decoding: Decoding, bands: Sequence[ErrorBand]
) -> State:
    return {
        "features": [_write_feature(feature) for feature in features],
        "decoding": _write_decoding(decoding),
        "bands": [
            {"growth": band.growth, "coverages": band.coverages, "multiples": band.quantiles}
            for band in bands
        ],
    }


def read_table_state(state: State) -> tuple[list[Feature], Decoding, list[ErrorBand]]:
    features = [_read_feature(feature) for feature in state["features"]]
    bands = [
        ErrorBand(growth=band["growth"], coverages=band["coverages"], quantiles=band["multiples"])
        for band in state["bands"]
    ]
    return features, _read_decoding(state["decoding"]), bands


def write_ode_state(
    scaling: OdeScaling, noise: NoiseModel, mean_initial_state: Array, split: SplitSpec
) -> State:
    return {
        "scaling": _write_ode_scaling(scaling),
        "noise": np.array(noise if np.any(noise.poisson) else noise[:2]).tolist(),
        "usual_start": mean_initial_state.tolist(),
        "split": split.model_dump_json(),
    }


def read_ode_state(state: State) -> tuple[OdeScaling, NoiseModel, Array, SplitSpec]:
    floor, relative, *poisson = np.array(state["noise"], float)
    return (
        _read_ode_scaling(state["scaling"]),
        NoiseModel(floor, relative, poisson[0] if poisson else np.zeros_like(floor)),
        np.array(state["usual_start"], float),
        SplitSpec.model_validate_json(state["split"]),
    )


def write_function(function: Function) -> State:
    match function:
        case EditedNetwork():
            return {"kind": "edited_network", "state": _write_edited_network(function)}
        case Network():
            state = _write_network(function, function.layers, "features")
            return {"kind": "network", "state": state}
        case Ensemble():
            members = [write_function(member) for member in function.members]
            return {
                "kind": "ensemble",
                "state": {"members": members, "shares": function.member_weights},
            }
        case LocalCorrection():
            return {"kind": "local_correction", "state": _write_local_correction(function)}
        case Formula():
            return {"kind": "formula", "state": _write_formula(function)}
        case VectorField():
            return {"kind": "vector_field", "state": write_vector_field(function)}
    raise TypeError(f"Format {FORMAT_VERSION} cannot store a {type(function).__name__}.")


def read_function(stored: State) -> Function:
    function: Function
    match stored["kind"], stored["state"]:
        case "edited_network", state:
            function = _read_edited_network(state)
        case "network", state:
            function = Network(*_read_layers(state, "features"), state["weights"])
        case "ensemble", state:
            function = _read_ensemble(state)
        case "local_correction", state:
            function = _read_local_correction(state)
        case "formula", state:
            function = _read_formula(state)
        case "vector_field", state:
            function = read_vector_field(state)
        case kind, _:
            raise ValueError(f"the function kind {kind!r} is unknown.")
    if not function.weights.isfinite().all():
        raise ValueError("its weights are not all finite.")
    return function


def write_vector_field(field: VectorField) -> State:
    wiring, network, known = field.layout, field.network, field.known_rates
    projection = wiring.output_projection
    return {
        "wiring": [
            wiring.variable_count,
            wiring.state_count,
            wiring.input_indices.tolist(),
            wiring.output_indices.tolist(),
        ],
        "projection": None if projection is None else projection.tolist(),
        "network": network and write_function(network),
        "known": known and _write_known_rates(known),
    }


def read_vector_field(state: State) -> VectorField:
    variable_count, state_count, input_indices, output_indices = state["wiring"]
    wiring = FieldLayout(
        variable_count=int(variable_count),
        state_count=int(state_count),
        input_indices=np.array(input_indices, np.int64),
        output_indices=np.array(output_indices, np.int64),
        output_projection=np.array(state["projection"], float) if state.get("projection") else None,
    )
    network = state["network"] and read_function(state["network"])
    return VectorField(wiring, network, state["known"] and _read_known_rates(state["known"]))


def _write_network(network: Network, layers: Sequence[Layer], grid_prefix: str) -> State:
    grids = {}
    for index, layer in enumerate(each.edge_layer for each in layers):
        if isinstance(layer, KanLayer):
            grids[f"{index}.{grid_prefix}.centre"] = layer.features.center
            grids[f"{index}.{grid_prefix}.radius"] = layer.features.radius
    return {
        "spec": network.spec.model_dump(mode="json"),
        "inputs": network.input_count,
        "weights": network.weights.detach(),
        "grids": grids,
    }


def _read_layers(state: State, grid_prefix: str) -> tuple[NetworkSpec, list[Layer]]:
    spec, input_count = NetworkSpec.model_validate(state["spec"]), int(state["inputs"])
    output_count = spec.layers[-1].width or 0
    if min(input_count, output_count) < 1:
        raise ValueError(f"its network has {input_count} inputs and {output_count} outputs.")
    spec.check_size(input_count, output_count)
    spec = spec.resolve_defaults(input_count, output_count)
    layers = make_layers(spec, input_count, like=state["weights"])
    for index, layer in enumerate(each.edge_layer for each in layers):
        if isinstance(layer, KanLayer):
            for key, buffer in (
                (f"{index}.{grid_prefix}.centre", layer.features.center),
                (f"{index}.{grid_prefix}.radius", layer.features.radius),
            ):
                if (values := state["grids"][key]).shape != buffer.shape:
                    raise ValueError(f"{key} must have shape {buffer.shape}, got {values.shape}.")
                buffer.copy_(values)
    return spec, layers


def _write_edited_network(network: EditedNetwork) -> State:
    state = _write_network(
        network, [layer.base_layer for layer in network.layers], "plain.features"
    )
    edits = [
        {"forms": layer.edge_types.tolist(), "offset": layer.offset_mask}
        for layer in network.layers
    ]
    return state | {"edits": edits}


def _read_edited_network(state: State) -> EditedNetwork:
    spec, base_layers = _read_layers(state, "plain.features")
    layers = []
    for layer, edits in zip(base_layers, state["edits"], strict=True):
        if not isinstance(layer, KanLayer):
            raise ValueError("its edited network has a layer that is not a KAN layer.")
        layers.append(EditedLayer(layer, np.array(edits["forms"], object), edits["offset"]))
    return EditedNetwork(spec, layers, state["weights"])


def _read_ensemble(state: State) -> Ensemble:
    members = []
    for member in map(read_function, state["members"]):
        if not isinstance(member, Network):
            raise ValueError("its ensemble has a member that is not a network.")
        members.append(member)
    return Ensemble(members, [float(weight) for weight in state["shares"]])


def _write_local_correction(function: LocalCorrection) -> State:
    bias, centers, coefficients = (part.detach() for part in function.split_weights()[1])
    return {
        "base": write_function(function.base),
        "base_weight": function.base_weight,
        "kernels": [
            {
                "scales": kernel.scales,
                "noise_ratio": kernel.noise_ratio,
                "fits_residuals": kernel.fits_residuals,
                "weight": kernel.weight,
            }
            for kernel in function.kernels
        ],
        "bias": bias,
        "centers": centers,
        "coefficients": coefficients,
    }


def _read_local_correction(state: State) -> LocalCorrection:
    base = read_function(state["base"])
    if not isinstance(base, Network | Ensemble):
        raise ValueError("its local correction has a base that is not a network or an ensemble.")
    kernels = [
        LaplaceKernel(
            scales=tuple(map(float, kernel["scales"])),
            noise_ratio=float(kernel["noise_ratio"]),
            fits_residuals=bool(kernel["fits_residuals"]),
            weight=float(kernel["weight"]),
        )
        for kernel in state["kernels"]
    ]
    if not all(0 < value < np.inf for k in kernels for value in (*k.scales, k.noise_ratio)):
        raise ValueError("its kernels' scales and noise ratios are not all positive and finite.")
    parts = CorrectionWeights(state["bias"], state["centers"], state["coefficients"])
    return LocalCorrection(base, float(state["base_weight"]), kernels, parts)


def _write_formula(formula: Formula) -> State:
    symbols = assign_symbols(formula.variables)
    return {
        "expressions": [
            to_text(tree, symbols, use_constant_names=True) for tree in formula.expressions
        ],
        "variables": list(formula.variables),
        "constants": list(formula.constant_names),
        "weights": formula.weights.detach(),
    }


def _read_formula(state: State) -> Formula:
    variables = state["variables"]
    values = dict(zip(state["constants"], state["weights"].tolist(), strict=True))
    formula = Formula(
        [parse_expression(text, variables, values) for text in state["expressions"]], variables
    )
    if set(formula.constant_names) != set(values) or len(set(variables)) != len(variables):
        raise ValueError("its constants or variables do not match its expressions.")
    return formula


def _write_known_rates(known: KnownRates) -> State:
    scaling = _write_ode_scaling(known.scaling)
    state = _write_formula(known) | {"scaling": scaling, "units": known.constant_scales.tolist()}
    floors = known.error_floors
    return state if floors is None else state | {"error_floors": floors.tolist()}


def _read_known_rates(state: State) -> KnownRates:
    formula, scaling = _read_formula(state), _read_ode_scaling(state["scaling"])
    scales = dict(zip(state["constants"], map(float, state["units"]), strict=True))
    floors = np.array(state["error_floors"], float) if "error_floors" in state else None
    if floors is not None and (floors.shape != (scaling.state_count,) or not (floors >= 0).all()):
        raise ValueError(f"its error_floors must be {scaling.state_count} numbers of 0 or more.")
    constant_scales = np.array([scales[name] for name in formula.constant_names])
    known = KnownRates(formula.expressions, scaling, constant_scales, floors)
    return known.with_weights(formula.weights.to(state["weights"].dtype))


def _write_ode_scaling(scaling: OdeScaling) -> State:
    transforms = [[name, write_column_scaling(each)] for name, each in scaling.transforms.items()]
    state = {
        "variables": scaling.variables,
        "states": scaling.state_count,
        "centre": scaling.center.tolist(),
        "scale": scaling.scale.tolist(),
        "duration": scaling.time_scale,
        "transforms": transforms,
    }
    return _omit_defaults(state, {"transforms": []})


def _read_ode_scaling(state: State) -> OdeScaling:
    variables, state_count = tuple(map(str, state["variables"])), int(state["states"])
    center, scale = np.array(state["centre"], float), np.array(state["scale"], float)
    divisors = np.append(scale, time_scale := float(state["duration"]))
    if not (center.shape == scale.shape == (len(variables),) and 0 < state_count <= len(variables)):
        raise ValueError(f"its scaling does not match its {len(variables)} variables.")
    if not (np.isfinite([*center, *divisors]).all() and (divisors > 0).all()):
        raise ValueError("its scaling needs finite centers and positive, finite scales.")
    return OdeScaling(
        variables=variables,
        state_count=state_count,
        center=center,
        scale=scale,
        time_scale=time_scale,
        transforms={name: read_column_scaling(each) for name, each in state.get("transforms", ())},
    )


def _write_feature(feature: Feature) -> State:
    state = {
        "name": feature.name,
        "column": feature.column,
        "category": feature.category,
        "flags_missing": feature.is_missing_flag,
        "fill": feature.fill_value,
        "scaling": _omit_defaults(write_column_scaling(feature.scaling), _SCALING_DEFAULTS),
    }
    return _omit_defaults(state, _FEATURE_DEFAULTS)


def _read_feature(stored: State) -> Feature:
    state = _FEATURE_DEFAULTS | stored
    return Feature(
        name=state["name"],
        column=state["column"],
        category=state["category"],
        is_missing_flag=state["flags_missing"],
        fill_value=state["fill"],
        scaling=read_column_scaling(state["scaling"]),
    )


def _write_decoding(decoding: Decoding) -> State:
    if isinstance(decoding, ClassDecoding):
        return {"kind": "classes", "target": decoding.target, "classes": decoding.classes}
    scalings = [write_column_scaling(scaling) for scaling in decoding.scalings]
    return {"kind": "numbers", "targets": decoding.targets, "scalings": scalings}


def _read_decoding(state: State) -> Decoding:
    match state["kind"]:
        case "classes":
            return ClassDecoding(target=state["target"], classes=state["classes"])
        case "numbers":
            scalings = tuple(map(read_column_scaling, state["scalings"]))
            return RegressionDecoding(targets=state["targets"], scalings=scalings)
    raise ValueError(f"the decoding kind {state['kind']!r} is unknown.")


def write_column_scaling(scaling: ColumnScaling) -> State:
    return {
        "curve": scaling.nonlinearity,
        "slope": scaling.slope,
        "offset": scaling.offset,
        "floor": scaling.floor,
        "shift": scaling.shift,
        "scale": scaling.scale,
    }


def read_column_scaling(stored: State) -> ColumnScaling:
    state = _SCALING_DEFAULTS | stored
    return ColumnScaling(
        nonlinearity=state["curve"],
        slope=state["slope"],
        offset=state["offset"],
        floor=state["floor"],
        shift=state["shift"],
        scale=state["scale"],
    )


def _omit_defaults(state: State, defaults: State) -> State:
    return {key: value for key, value in state.items() if value != defaults.get(key, ...)}
