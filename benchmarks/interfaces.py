"""Overhead of each interface over the library, for fitting and predicting, and startup time.

python -m benchmarks.interfaces
"""

import argparse
import io
import json
import statistics
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

import kan_engine
from benchmarks import queueing
from benchmarks.deployments import create_deployment
from benchmarks.timing import measure_seconds
from tests.support.api import Api

INPUTS = ["a", "b", "c", "d"]
TASK = {"kind": "regression", "targets": ["y"]}
SETTINGS = {
    "network": {"layers": [{"kind": "add", "width": 5}, {"kind": "lean"}]},
    "training": {"max_steps": 30, "patience": 0},
}


def generate_table(row_count):
    frame = pd.DataFrame(
        np.random.default_rng(row_count).uniform(-1, 1, (row_count, 4)), columns=INPUTS
    )
    return frame.assign(y=np.sin(2 * frame.a) * frame.b + frame.c**2 - frame.d)


def run_cli(deployment, *arguments):
    result = deployment.run(*map(str, arguments))
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_fit_calls(deployment, api, client, frame):
    """Return a call for each interface that trains on `frame`, given in its native format."""
    frame.to_parquet(path := deployment.directory / "train.parquet")
    spec = json.dumps(SETTINGS)
    return {
        "library": lambda: kan_engine.fit(frame, {"task": TASK, **SETTINGS}),
        "HTTP": lambda: api.train(api.upload(path.read_bytes()), TASK, **SETTINGS),
        "SDK": lambda: client.fit(frame, "y", **SETTINGS).wait(progress=False),
        "CLI": lambda: run_cli(deployment, "fit", path, "-t", "y", "--spec", spec),
    }


def build_predict_calls(deployment, api, model, frame):
    local_model = kan_engine.load_model(model.download())
    if len(frame) == 1:
        row = frame.to_dict("records")[0]
        cells = [f"{name}={value}" for name, value in row.items()]
        http, cli = partial(api.predict, model.id, [row]), cells
    else:
        frame.to_feather(path := deployment.directory / "rows.arrow", compression="uncompressed")
        http = partial(post_arrow, api, model.id, serialize_arrow_stream(frame))
        cli = [path, "--output", deployment.directory / "predicted.arrow"]
    return {
        "library": lambda: local_model.predict(frame),
        "HTTP": http,
        "SDK": lambda: model.predict(frame),
        **({"SDK, rows": lambda: model.predict_rows([row])} if len(frame) == 1 else {}),
        "CLI": lambda: run_cli(deployment, "predict", model.id, *cli),
    }


def serialize_arrow_stream(frame):
    arrow = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(sink := io.BytesIO(), arrow.schema) as writer:
        writer.write_table(arrow)
    return sink.getvalue()


def post_arrow(api, model_id, content):
    api.post(f"/v1/models/{model_id}/predict?output=arrow", content=content).raise_for_status()


def compare_interfaces(title, calls, seconds):
    """Run each call once as a warm-up, then at least three times and for at least `seconds`."""
    print(f"\n{title}")
    library_median = None
    for name, call in calls.items():
        call()
        times = []
        while len(times) < 3 or sum(times) < seconds:
            times.append(measure_seconds(call))
        median = statistics.median(times)
        library_median = library_median or median
        spread = f"({1e3 * min(times):,.1f} to {1e3 * max(times):,.1f})"
        print(f"  {name:<10}{1e3 * median:>10,.1f} ms {spread:<24}{median / library_median:>9.2f}x")


def report_startup_times(deployment, torch_seconds):
    """Time `kansmith fit` with no server running, excluding its reported training time."""
    generate_table(500).to_csv(path := deployment.directory / "small.csv", index=False)
    arguments = ("fit", path, "-t", "y", "--spec", json.dumps(SETTINGS), "--json")

    def measure_overhead():
        outputs = []
        seconds = measure_seconds(lambda: outputs.append(run_cli(deployment, *arguments)))
        return seconds - json.loads(outputs[0])["metrics"]["seconds"]

    for name, measure in {
        "kansmith --help": lambda: measure_seconds(lambda: run_cli(deployment, "--help")),
        "kansmith fit with a server of its own, beyond training": measure_overhead,
    }.items():
        seconds = statistics.median(measure() for _ in range(3))
        print(f"{name}: {seconds:.2f} s, {seconds / torch_seconds:.1f}x the import")


def main():
    from kansmith import Client

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="minimum time per figure")
    seconds = parser.parse_args().seconds
    kan_engine.warm_up()
    torch_seconds = statistics.median(queueing.measure_torch_import() for _ in range(3))
    print(f"import torch: {torch_seconds:.2f} s")
    with create_deployment() as deployment:
        report_startup_times(deployment, torch_seconds)
        deployment.serve()
        api, client = Api(deployment.url, deployment.key), Client(deployment.url, deployment.key)
        # First, so that nothing is timed while the worker warms up.
        model = client.fit(generate_table(50_000), "y", **SETTINGS).wait(progress=False)
        for row_count in (500, 50_000):
            compare_interfaces(
                f"Fit {row_count:,} rows",
                build_fit_calls(deployment, api, client, generate_table(row_count)),
                seconds,
            )
        for row_count in (1, 1_000_000):
            calls = build_predict_calls(
                deployment, api, model, generate_table(row_count)[INPUTS] * 0.99
            )
            compare_interfaces(f"Predict {row_count:,} row(s)", calls, seconds)


if __name__ == "__main__":
    main()
