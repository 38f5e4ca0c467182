"""Translate `--gpus` into the device identifiers that the training children receive."""

import re
from itertools import takewhile

_INDEX = re.compile(r"[0-9]{1,9}")
_UUID = re.compile(r"(GPU|MIG)-[0-9A-Za-z/-]+")


def resolve_gpus(option: str, visible_devices: str | None) -> list[str]:
    """Return a value of `CUDA_VISIBLE_DEVICES` for each entry of `--gpus`.

    A scheduler such as Slurm assigns GPUs through `CUDA_VISIBLE_DEVICES`. Indices refer to that
    list, as they do in any CUDA program, so the worker never uses another job's GPU.

    Args:
        option: Comma-separated indices or UUIDs, or an empty string for no GPU.
        visible_devices: The worker's own `CUDA_VISIBLE_DEVICES`, or None if it is not set.

    Raises:
        ValueError: An entry is malformed, or is not among `visible_devices`.
    """
    entries = _split_list(option) if option else []
    for entry in entries:
        if not _is_device_identifier(entry):
            raise ValueError(
                f"--gpus takes comma-separated indices or UUIDs, such as 0,1; got {entry!r}."
            )
    if visible_devices is None:
        return entries
    return [_resolve_entry(entry, visible_devices) for entry in entries]


def _resolve_entry(entry: str, visible_devices: str) -> str:
    # CUDA ignores an invalid identifier, such as -1, and all that follow it.
    devices = list(takewhile(_is_device_identifier, _split_list(visible_devices)))
    if _INDEX.fullmatch(entry):
        if int(entry) < len(devices):
            return devices[int(entry)]
    elif entry in devices:
        return entry
    variable = f"CUDA_VISIBLE_DEVICES={visible_devices!r}"
    if not devices:
        raise ValueError(f"{variable} hides every GPU. Request a GPU for this job, or unset it.")
    indices = ",".join(map(str, range(len(devices))))
    raise ValueError(
        f"--gpus {entry} is not among the visible GPUs. Indices count from 0 within {variable}, "
        f"so --gpus {indices} selects all of them."
    )


def _split_list(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",")]


def _is_device_identifier(entry: str) -> bool:
    return bool(_INDEX.fullmatch(entry) or _UUID.fullmatch(entry))
