"""MATLAB, NumPy and HDF5 files become one table."""

import io

import h5py
import numpy as np
import pytest
import scipy.io

from kan_engine.spec.base import InputError
from tests.support.files import read_content

TIMES = np.arange(6) / 2
STATES = np.arange(12.0).reshape(6, 2) ** 2
EXPECTED = {"t": [*TIMES], "x_1": [*STATES[:, 0]], "x_2": [*STATES[:, 1]]}


def build_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def build_npz(arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def build_matlab(arrays):
    scipy.io.savemat(file := io.BytesIO(), arrays, do_compression=True)
    return file.getvalue()


def build_hdf5(arrays, edit_file=lambda file: None, **options):
    with h5py.File(buffer := io.BytesIO(), "w", **options) as file:
        for name, array in arrays.items():
            file[name] = array
        edit_file(file)
    return buffer.getvalue()


def build_matlab_7_3(arrays):
    """An HDF5 file of transposed matrices, behind MATLAB's header."""
    matrices = {name: np.atleast_2d(array).T for name, array in arrays.items()}
    header = b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM"
    return header + build_hdf5(matrices, userblock_size=512)[len(header) :]


def get_error_code(content, **options):
    with pytest.raises(InputError) as raised:
        read_content(content, **options)
    return raised.value.code


BUILDERS = [build_npz, build_matlab, build_hdf5, build_matlab_7_3]


@pytest.mark.parametrize("build_file", BUILDERS)
@pytest.mark.parametrize("states", [STATES, STATES.T.astype(">f4")], ids=["rows", "columns"])
def test_arrays_of_equal_length_are_joined(build_file, states):
    table = read_content(build_file({"t": TIMES, "x": states, "gain": np.array(2.5)}))
    assert table.cells == EXPECTED
    assert "'gain'" in table.notices[0]


@pytest.mark.parametrize("build_file", BUILDERS)
def test_grid_becomes_one_row_per_point(build_file):
    positions = np.arange(5.0)
    arrays = {"t": TIMES, "u": 10 * positions[:, None] + TIMES, "x": positions}
    cells = read_content(build_file(arrays)).cells
    assert len(set(cells["u"])) == 30
    assert cells["u"] == [10 * x + t for x, t in zip(cells["x"], cells["t"], strict=True)]


def test_trajectories_are_numbered():
    cells = read_content(build_npz({"t": TIMES, "x": np.stack([STATES] * 3)})).cells
    expected = {name: values * 3 for name, values in EXPECTED.items()}
    assert cells == {"axis_1": np.repeat(range(3), 6).tolist()} | expected


def test_train_and_test_arrays_are_stacked():
    arrays = {"train_input": STATES[:4], "train_label": TIMES[:4, None]}
    arrays |= {"test_input": STATES[4:], "test_label": TIMES[4:, None]}
    cells = read_content(build_npz(arrays)).cells
    assert (cells["input_2"], cells["label"]) == (EXPECTED["x_2"], EXPECTED["t"])
    assert cells["split"] == ["train"] * 4 + ["test"] * 2


def test_npy_matrix_and_records():
    assert read_content(build_npy(STATES)).cells["column_2"] == EXPECTED["x_2"]
    records = np.array([(1.5, b"red", 1j), (2.5, b"blue", 2)], "f2,S4,c8")
    assert read_content(build_npy(records)).cells == {
        "f0": [1.5, 2.5],
        "f1": ["red", "blue"],
        "f2": [0, 2],
        "f2_imag": [1, 0],
    }


def test_matlab_structs_and_cell_strings():
    labels = np.array(["red", "blue"] * 3, object)
    cells = read_content(build_matlab({"run": {"t": TIMES, "label": labels}})).cells
    assert cells == {"run.t": EXPECTED["t"], "run.label": list(labels)}


def test_sheet_selects_group():
    content = build_hdf5({"a/t": TIMES[:3], "b/t": TIMES, "b/label": [b"u", b"v"] * 3})
    assert read_content(content).read_as.sheets[:2] == ("a", "b")
    assert read_content(content).cells["b.label"] == ["u", "v"] * 3
    assert read_content(content, sheet="a").cells == {"a.t": [0, 0.5, 1]}
    assert get_error_code(content, sheet="c") == "unknown_sheet"


def test_hdf5_packing_attributes_are_applied():
    def add_attributes(file):
        file["x"].attrs.update({"_FillValue": [-1], "scale_factor": [0.5], "add_offset": [10]})

    assert read_content(build_hdf5({"x": [2, -1]}, add_attributes)).cells == {"x": [11, None]}


def test_hdf5_never_reads_other_files(tmp_path):
    (other_path := tmp_path / "other.h5").write_bytes(build_hdf5({"x": TIMES}))

    def add_references(file):
        file["link"] = h5py.ExternalLink(other_path, "x")
        file.create_dataset("external", (6,), "u1", external=[(other_path, 0, 6)])
        layout = h5py.VirtualLayout((6,), float)
        layout[:] = h5py.VirtualSource(other_path, "x", (6,))
        file.create_virtual_dataset("virtual", layout)

    assert list(read_content(build_hdf5({"t": TIMES}, add_references)).cells) == ["t"]


def test_unallocated_hdf5_dataset_counts_against_size_limit():
    content = build_hdf5({}, lambda file: file.create_dataset("x", (10**10,), float, chunks=True))
    assert get_error_code(content) == "table_too_large"


def test_pickled_objects_are_rejected():
    objects = np.array([{"a": 1}], object)
    assert get_error_code(build_npy(objects)) == "unsupported_format"
    assert get_error_code(build_npz({"x": objects})) == "unsupported_format"


@pytest.mark.parametrize("build_file", [*BUILDERS, lambda arrays: build_npy(arrays["x"])])
def test_truncated_file_is_rejected(build_file):
    assert get_error_code(build_file({"x": STATES})[:-20]) == "damaged_file"
