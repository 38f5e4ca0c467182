"""Serving cost, against a bare FastAPI echo, MLflow and the engine alone.

    python -m benchmarks.serving [--peers VENV]

VENV is a virtual environment with MLflow. Servers use one core, and the load generator another.
"""

import argparse
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import torch

import kan_engine
from benchmarks.deployments import create_deployment
from benchmarks.interfaces import INPUTS, SETTINGS, TASK, generate_table, serialize_arrow_stream
from benchmarks.raw_http import RawRequest, measure_throughput
from benchmarks.timing import measure_seconds
from tests.support.waiting import wait_until

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORES, LOAD_CORES = CORES[:1], CORES[-1:]
ROUND_COUNT = 5
ROW = dict.fromkeys(INPUTS, 0.5)

ECHO_SERVER_SOURCE = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/echo")
async def echo(body: dict) -> dict:
    return body
uvicorn.run(app, port=int(sys.argv[1]), access_log=False, timeout_keep_alive=600)
"""
# MLflow gets the same model as a NumPy module, so it does not load PyTorch.
MLFLOW_WRAPPER_SOURCE = """
import mlflow, pandas
class Wrapper(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return pandas.DataFrame(predict(model_input))
mlflow.models.set_model(Wrapper())
"""
MLFLOW_SAVE_SOURCE = """
import mlflow
mlflow.pyfunc.save_model("saved", python_model="wrapped.py", pip_requirements=[])
"""


def compare_measurements(title, measure_subject, measure_baseline, unit="ms", scale=1e3):
    """Alternate two measurements, so that noise affects both, and print their ratio."""
    measure_subject(), measure_baseline()
    rounds = [(measure_subject(), measure_baseline()) for _ in range(ROUND_COUNT)]
    ratios = [subject / baseline for subject, baseline in rounds]
    subject, baseline = (scale * statistics.median(side) for side in zip(*rounds, strict=True))
    print(
        f"{title:<58}{subject:>10,.3f} against {baseline:>9,.3f} {unit:<4}"
        f"{statistics.median(ratios):>7.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        flush=True,
    )


def build_median_timer(call, count=400):
    return lambda: statistics.median(measure_seconds(call) for _ in range(count))


def set_affinity(process, cores):
    for member in (process, *process.children(recursive=True)):
        for thread in member.threads():
            os.sched_setaffinity(thread.id, cores)


@contextmanager
def run_peer_server(command, call, directory, **environment):
    """Run `command` on `SERVER_CORES` for the duration of the block, once it answers `call`."""
    from tests.support.deployment import kill_process_tree

    with (directory / "peer.log").open("ab") as log:
        environment = os.environ | environment
        process = psutil.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        wait_until(call.is_server_ready)
        set_affinity(process, SERVER_CORES)
        yield
    finally:
        kill_process_tree(process)


def compare_with_mlflow(api, model_id, predict, mlflow_venv, directory):
    from tests.support.deployment import find_free_port

    module = api.get(f"/v1/models/{model_id}/export?format=numpy").text
    (directory / "wrapped.py").write_text(module + MLFLOW_WRAPPER_SOURCE)
    environment = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{mlflow_venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    save_command = [mlflow_venv / "bin/python", "-c", MLFLOW_SAVE_SOURCE]
    subprocess.run(save_command, cwd=directory, env=os.environ | environment, check=True)
    port = find_free_port()
    mlflow_request = RawRequest(port, "/invocations", {"dataframe_records": [ROW]})
    serve = ["models", "serve", "-m", "saved", "--env-manager", "local", "-p", str(port)]
    serve_command = [mlflow_venv / "bin/mlflow", *serve]
    with run_peer_server(serve_command, mlflow_request, directory, **environment):
        rates = (
            partial(measure_throughput, call, connection_count=32, seconds=1)
            for call in (predict, mlflow_request)
        )
        compare_measurements(
            "Predict at 32 connections, against MLflow", *rates, unit="/s", scale=1
        )


def compare_with_engine(api, server, build_request, model_id):
    frame = generate_table(1_000_000)[INPUTS] * 0.99
    model = kan_engine.load_model(api.get(f"/v1/models/{model_id}/download").content)
    time_engine = partial(measure_seconds, lambda: model.predict(frame))
    for output_format, content in {
        "arrow": serialize_arrow_stream(frame),
        "parquet": frame.to_parquet(),
    }.items():
        call = build_request(f"/v1/models/{model_id}/predict?output={output_format}", content)
        title = f"Predict a million rows as {output_format.title()}, against the engine"
        compare_measurements(title, partial(measure_seconds, call), time_engine)
    report_peak_memory(server)


def read_peak_rss_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def report_peak_memory(server):
    """Costly requests run in the API's child processes, so those are reported too."""
    child_peaks = [read_peak_rss_mb(child) for child in server.children(recursive=True)]
    print(f"  Peak memory so far, in MB: API {read_peak_rss_mb(server)}, children {child_peaks}")


def generate_csv(row_count):
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.Table.from_pandas(generate_table(row_count)), sink)
    return sink.getvalue().to_pybytes()


def report_upload_times(server, build_request, upload_large):
    upload_small, upload_tenth = (
        build_request("/v1/datasets", generate_csv(rows)) for rows in (200, 100_000)
    )
    upload_small()  # May start a child process.
    print(f"Upload 200 rows of CSV: {1e3 * build_median_timer(upload_small, 50)():.1f} ms")
    upload_tenth()
    for child in server.children():
        set_affinity(child, LOAD_CORES)
    title = f"Upload 10x the rows of CSV ({len(upload_large.payload) / 1e6:.0f} MB), against 1x"
    compare_measurements(
        title, partial(measure_seconds, upload_large), partial(measure_seconds, upload_tenth)
    )
    report_peak_memory(server)


def report_latency_under_load(api, predict, upload_large):
    dataset = api.upload(generate_table(20_000))

    def measure_p99():
        # The client shares the server's core. Training and uploading use the other one.
        os.sched_setaffinity(0, SERVER_CORES)
        times, deadline = [], time.perf_counter() + 1.5
        while time.perf_counter() < deadline:
            times.append(measure_seconds(predict))
        os.sched_setaffinity(0, LOAD_CORES)
        return np.quantile(times, 0.99)

    def measure_p99_under_load():
        training = {"optimizer": "adam", "max_steps": 10**6, "patience": 0}
        run = api.submit(dataset, TASK, network=SETTINGS["network"], training=training)
        wait_until(lambda: api.refresh(run)["status"] == "running")
        (upload := threading.Thread(target=upload_large)).start()
        latency = measure_p99()
        assert api.refresh(run)["status"] == "running"
        api.wait(api.json("POST", f"/v1/runs/{run['id']}/cancel"))
        upload.join()
        return latency

    compare_measurements(
        "Predict (p99) while training and uploading, against idle",
        measure_p99_under_load,
        measure_p99,
    )


def train_oscillator(api):
    times = np.linspace(0, 3.5, 36)
    frame = pd.DataFrame({"t": times, "x": np.cos(2 * times), "y": np.sin(2 * times)})
    network = {"layers": [{"kind": "add", "width": 10}, {"kind": "lean", "multiplied": 5}]}
    task = {"kind": "ode", "time": "t", "states": ["x", "y"]}
    return api.train(frame, task, network=network)["model_id"]


def run_measurements(deployment, mlflow_venv):
    from tests.support.deployment import find_free_port

    deployment.run("migrate")
    server, worker = deployment.serve("api"), deployment.start("worker")
    api = deployment.workspace()
    build_request = partial(RawRequest, deployment.port, key=api.key)
    model_id = api.train(generate_table(5000), TASK, **SETTINGS)["model_id"]
    ode_id = train_oscillator(api)
    set_affinity(server, SERVER_CORES)
    set_affinity(worker, LOAD_CORES)
    os.sched_setaffinity(0, LOAD_CORES)
    predict = build_request(f"/v1/models/{model_id}/predict", {"rows": [ROW]})
    simulation_spec = {"initial": {"x": 1, "y": 0}, "times": np.linspace(0, 14, 141).tolist()}
    simulate = build_request(f"/v1/models/{ode_id}/simulate", simulation_spec)
    echo = RawRequest(port := find_free_port(), "/echo", {"rows": [ROW]})
    echo_command = [sys.executable, "-c", ECHO_SERVER_SOURCE, str(port)]
    with run_peer_server(echo_command, echo, deployment.directory):
        for title, timer in {
            "Predict one row, against the echo": build_median_timer(predict),
            "Simulate 141 points, against the echo": build_median_timer(simulate, 100),
        }.items():
            compare_measurements(title, timer, build_median_timer(echo))
    if mlflow_venv:
        compare_with_mlflow(api, model_id, predict, mlflow_venv.resolve(), deployment.directory)
    compare_with_engine(api, server, build_request, model_id)
    upload_large = build_request("/v1/datasets", generate_csv(1_000_000))
    report_upload_times(server, build_request, upload_large)
    report_latency_under_load(api, predict, upload_large)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="a virtual environment that has MLflow")
    mlflow_venv = parser.parse_args().peers
    torch.set_num_threads(1)
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with create_deployment(environment=one_thread) as deployment:
        run_measurements(deployment, mlflow_venv)


if __name__ == "__main__":
    main()
