"""The export formats of a model."""

from typing import Literal

ExportFormat = Literal["onnx", "numpy"]
