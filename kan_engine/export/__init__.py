"""A model as an ONNX file or a standalone NumPy module, from its columns to its predictions."""

from typing import NamedTuple

from kan_engine.export.models import write_model
from kan_engine.export.numpy_graph import NumpyGraph
from kan_engine.export.onnx_graph import OnnxGraph
from kan_engine.export.operator import write_operator_model
from kan_engine.export.pde import write_pde_model
from kan_engine.models.base import Model
from kan_engine.spec.export import ExportFormat

write_model.register(write_operator_model)
write_model.register(write_pde_model)

_FORMATS = {
    "onnx": (OnnxGraph, "application/octet-stream", ".onnx"),
    "numpy": (NumpyGraph, "text/x-python", ".py"),
}


class Export(NamedTuple):
    data: bytes
    media_type: str
    suffix: str


def export_model(model: Model, format: ExportFormat) -> Export:
    """Export a model's predictions, or an ODE model's rates, in float64 and the user's units."""
    graph_class, media_type, suffix = _FORMATS[format]
    graph = graph_class()
    return Export(graph.serialize(write_model(model, graph)), media_type, suffix)
