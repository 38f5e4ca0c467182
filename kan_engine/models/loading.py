"""Open a model file: safetensors with a versioned JSON document in its header, never pickle."""

from safetensors import SafetensorError

from kan_engine.archive import unpack_state
from kan_engine.models.base import Model
from kan_engine.models.file_format import (
    FORMAT_VERSION,
    ModelDocument,
    read_document,
    read_format_version,
)
from kan_engine.models.ode import OdeModel
from kan_engine.models.operator import OperatorModel
from kan_engine.models.pde import PdeModel
from kan_engine.models.table import TableModel
from kan_engine.spec.base import InputError

MODEL_CLASSES: dict[str, type[Model]] = {
    each.kind: each for each in (TableModel, OdeModel, OperatorModel, PdeModel)
}
_READ_ERRORS = (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def load_model(data: bytes) -> Model:
    """Open a model file on the CPU."""
    try:
        stored = unpack_state(data)
        version = read_format_version(stored)
        if version <= FORMAT_VERSION:
            return _build_model(read_document(stored))
    except _READ_ERRORS as error:
        detail = f"This is not a Kansmith model file, or it is damaged: {str(error)[:200]}"
        raise InputError("damaged_model", detail) from error
    raise InputError(
        "newer_model_format",
        f"The model has format {version}, and this version reads up to {FORMAT_VERSION}. "
        "Upgrade Kansmith.",
    )


def _build_model(document: ModelDocument) -> Model:
    model_class = MODEL_CLASSES[document.kind]
    model = model_class.from_state(document.card, document.function, document.state)
    model.attributions, model.validation_leaked = document.attributions, document.validation_leaked
    model.provenance = document.provenance
    return model
