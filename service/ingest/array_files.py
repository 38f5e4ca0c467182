"""Load the named arrays of NumPy, MATLAB and HDF5 files. Nothing is ever unpickled."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kan_engine.spec.base import InputError
from service.ingest.array_tables import Arrays, tabulate_arrays
from service.ingest.formats import translate_errors
from service.ingest.limits import MAX_COLUMNS, MAX_IN_MEMORY_BYTES, check_decoded_size
from service.ingest.source import Batches, Source

if TYPE_CHECKING:
    import h5py

_MAX_LISTED_NAMES = 50


def read_numpy(source: Source) -> Batches:
    with translate_errors("NumPy", Exception):
        try:
            content = np.load(source.path, mmap_mode="r", allow_pickle=False)
            if isinstance(content, np.ndarray):
                arrays: Arrays = {"": content}
            else:
                with content:
                    arrays = {name: content[name] for name in _select_names(source, content.files)}
        except ValueError as error:
            if "object" not in str(error).lower():
                raise
            raise InputError(
                "unsupported_format",
                "The file holds Python objects, which are never loaded, since a pickle can run "
                "code. Save arrays of numbers or strings, as np.savez(file, t=t, x=x) does.",
            ) from None
    return tabulate_arrays(source, arrays)


def read_matlab(source: Source) -> Batches:
    import scipy.io

    with translate_errors("MATLAB", Exception), source.path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:  # Version 7.3 is HDF5.
            return read_hdf5(source, is_matlab=True)
        _check_size(source, sum(8 * math.prod(shape) for _, shape, _ in scipy.io.whosmat(file)))
        variables = scipy.io.loadmat(file, simplify_cells=True)
        arrays = dict(_flatten_structs({k: v for k, v in variables.items() if k[:2] != "__"}))
    return tabulate_arrays(
        source, {name: arrays[name] for name in _select_names(source, [*arrays])}
    )


def _flatten_structs(variables: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any] | None]]:
    """Yield each array under its dotted path; None for objects such as tables."""
    for name, value in variables.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {key: [item.get(key) for item in value] for key in value[0]}
        if isinstance(value, dict):
            yield from _flatten_structs({f"{name}.{key}": item for key, item in value.items()})
            continue
        items = (
            list(value) if isinstance(value, list) or getattr(value, "dtype", None) == "O" else None
        )
        if items is None:
            is_array = type(value) is np.ndarray or np.isscalar(value)
            yield name, np.asarray(value) if is_array else None
        elif len({np.shape(item) for item in items if type(item) is not dict}) == 1:
            yield name, np.array(items)
        else:
            yield name, None


def read_hdf5(source: Source, is_matlab: bool = False) -> Batches:
    import h5py

    datasets: dict[str, h5py.Dataset] = {}

    def collect_dataset(path: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and not (is_matlab and path.startswith("#")):
            datasets[path.replace("/", ".")] = item

    with translate_errors("HDF5", Exception), h5py.File(source.path, "r", locking=False) as file:
        # This follows hard links only, never a link to another file.
        file.visititems(collect_dataset)
        selected = {name: datasets[name] for name in _select_names(source, list(datasets))}
        _check_size(
            source, sum((d.size or 0) * max(d.dtype.itemsize, 8) for d in selected.values())
        )
        arrays = {name: _read_dataset(dataset, is_matlab) for name, dataset in selected.items()}
    return tabulate_arrays(source, arrays)


def _read_dataset(dataset: h5py.Dataset, is_matlab: bool) -> NDArray[Any] | None:
    """Return the values, or None if they are not numbers or strings held in this file."""
    attributes = dataset.attrs
    # External and virtual datasets would read files on the server.
    if dataset.external or dataset.is_virtual or not dataset.size:
        return None
    if is_matlab:
        is_numeric = not {"MATLAB_object_decode", "MATLAB_empty"} & set(attributes)
        is_numeric &= attributes.get("MATLAB_class") not in (b"char", b"cell")
        return np.asarray(dataset[()]).T if is_numeric else None
    if attributes.get("NAME", b"")[:26] == b"This is a netCDF dimension":
        return None
    values = np.asarray(dataset[()])
    if values.dtype.kind not in "iuf":
        return values
    # The CF conventions of netCDF-4 files.
    for key in {"_FillValue", "missing_value"} & set(attributes):
        values = np.where(np.isin(values, attributes[key]), np.nan, values)
    if {"scale_factor", "add_offset"} & set(attributes):
        values = values * attributes.get("scale_factor", 1.0) + attributes.get("add_offset", 0.0)
    return values


def _select_names(source: Source, names: list[str]) -> list[str]:
    """Return the variables within the variable or group that `sheet` names; by default, all."""
    groups = [name.rpartition(".")[0] for name in names]
    choices = list(dict.fromkeys([*filter(None, groups), *names]))
    source.read_as |= {"sheet": source.options.sheet, "sheets": choices[:MAX_COLUMNS]}
    if (sheet := source.options.sheet) is None:
        return names
    if selected := [name for name in names if name == sheet or name.startswith(f"{sheet}.")]:
        return selected
    listing = ", ".join(map(repr, choices[:_MAX_LISTED_NAMES]))
    raise InputError("unknown_sheet", f"No variable is named {sheet!r}. The file has {listing}.")


def _check_size(source: Source, byte_count: int) -> None:
    check_decoded_size(byte_count, min(source.max_decoded_bytes, MAX_IN_MEMORY_BYTES))
