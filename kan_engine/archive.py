"""Nested JSON and tensors in one safetensors file: the container of models and checkpoints."""

import json
from typing import Any

import safetensors.torch
from torch import Tensor

type State = dict[str, Any]
"""Nested dicts and lists of JSON values and tensors."""

_TENSOR_KEY = "$tensor"


def pack_state(state: State) -> bytes:
    """Serialize `state`. The JSON goes in the header, with each tensor replaced by its key."""
    tensors: dict[str, Tensor] = {}

    def store_tensor(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(f"A state holds JSON values and tensors, not {type(value).__name__}.")
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {_TENSOR_KEY: key}

    document = json.dumps(state, default=store_tensor, separators=(",", ":"))
    return safetensors.torch.save(tensors, metadata={"kansmith": document})


def unpack_state(data: bytes) -> State:
    tensors = safetensors.torch.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])

    def resolve_tensor(value: dict[str, Any]) -> Any:
        return tensors[value[_TENSOR_KEY]] if value.keys() == {_TENSOR_KEY} else value

    return json.loads(header["__metadata__"]["kansmith"], object_hook=resolve_tensor)
