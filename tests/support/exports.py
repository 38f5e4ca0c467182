"""Run an exported model as its user would."""

import numpy as np
import onnxruntime
import pandas as pd


def run_onnx(data, columns):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(data, options)
    feed = {
        port.name: _to_onnx_array(pd.Series(columns[port.name]), port.type)
        for port in session.get_inputs()
    }
    return dict(
        zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True)
    )


def run_module(data, columns):
    module = {}
    exec(data, module)
    return module["predict"](columns)


RUNNERS = {"onnx": run_onnx, "numpy": run_module}


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=1e-10, atol=1e-12, err_msg=name)
        else:
            assert list(actual[name]) == list(values)


def _to_onnx_array(column, onnx_type):
    if onnx_type == "tensor(string)":
        return column.astype(object).fillna("").to_numpy()
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0)).dt.total_seconds()
    return column.to_numpy(np.float64)
