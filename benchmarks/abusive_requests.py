"""The scenarios of `benchmarks.abuse`.

Each takes a deployment and a client, prepares its inputs, and returns a function that sends its
requests and lists their outcomes: a status, with the problem's code if it was refused.
"""

import http.client
import io
import json
import time
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import kan_engine

JSON_HEADERS = {"Content-Type": "application/json"}
REGRESSION_TASK = {"kind": "regression", "targets": ["y"]}
ONE_LAYER = {"layers": [{"kind": "add"}]}
CLIENT_TIMEOUT_SECONDS = 10
"""How long the clients of a flood wait before they disconnect."""


def fit_small_model():
    frame = pd.DataFrame({"x": np.linspace(0, 1, 50)}).eval("y = x**2")
    return kan_engine.fit(frame, {"task": REGRESSION_TASK, "network": ONE_LAYER}).model


@cache
def fit_oscillator():
    """An undamped oscillator, whose simulation takes steps for as long as it is allowed to."""
    times = np.linspace(0, 7, 50)
    frame = pd.DataFrame({"t": times, "x": np.cos(times), "v": -np.sin(times)})
    task = {"kind": "ode", "time": "t", "states": ["x", "v"]}
    return kan_engine.fit(frame, {"task": task, "network": ONE_LAYER}).model


@cache
def fit_classifier():
    x = np.linspace(0, 1, 1000, endpoint=False)
    frame = pd.DataFrame({"x": x, "y": [f"class {int(100 * value)}" for value in x]})
    task = {"kind": "classification", "target": "y"}
    training = {"optimizer": "adam", "max_steps": 5}
    return kan_engine.fit(frame, {"task": task, "network": ONE_LAYER, "training": training}).model


@cache
def fit_large_network():
    """A million edges and 9 million parameters, close to the largest network that is accepted."""
    frame = pd.DataFrame({"x": np.linspace(0, 1, 20)}).eval("y = x**2")
    layers = [{"kind": "add", "width": 1000}] * 2 + [{"kind": "add"}]
    network = {"basis": "rbf", "grid": 8, "layers": layers}
    training = {"optimizer": "adam", "max_steps": 1}
    spec = {"task": REGRESSION_TASK, "network": network, "training": training}
    return kan_engine.fit(frame, spec).model


def upload_model(api, model):
    return f"/v1/models/{api.json('POST', '/v1/models', content=model.to_bytes())['id']}"


def send_request(api, method, path, **options):
    """Read the whole response without keeping it."""
    with api.stream(method, path, timeout=None, **options) as response:
        if response.is_success:
            for _ in response.iter_raw():
                pass
            return [str(response.status_code)]
        return [f"{response.status_code} {json.loads(response.read())['code']}"]


def send_flood(server, api, count, method, path, body=None):
    """Send `count` requests at once, read no successful body, and disconnect after a timeout."""
    headers = JSON_HEADERS | {"Authorization": f"Bearer {api.key}"}
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
            for _ in range(count)
        ]
        for connection in connections:
            connection.request(method, path, body, headers)
        time.sleep(CLIENT_TIMEOUT_SECONDS)
        return [read_outcome(connection) for connection in connections]


def read_outcome(connection):
    connection.sock.settimeout(0.001)
    with suppress(TimeoutError), closing(connection.getresponse()) as response:
        if response.status == 200:
            return "200"
        assert response.status != 429 or response.headers["Retry-After"]
        return f"{response.status} {json.load(response)['code']}"
    return "abandoned"


def prepare_parquet(server, api):
    """A small Parquet file that repeats one 4 KB text cell in 2,000,000 rows."""
    cells = pa.DictionaryArray.from_arrays(np.zeros(2_000_000, np.int32), ["text" * 1024])
    pq.write_table(pa.table({"note": cells}), file := io.BytesIO(), store_schema=False)
    return lambda: send_request(api, "POST", "/v1/datasets", content=file.getvalue())


def prepare_nulls(server, api):
    """A simulation whose control is 10,000,000 nulls."""
    path = f"{upload_model(api, fit_oscillator())}/simulate"
    body = json.dumps({"times": [0, 1], "controls": {"u": [None] * 10_000_000}}).encode()
    return lambda: send_request(api, "POST", path, content=body, headers=JSON_HEADERS)


def prepare_rows(server, api):
    """200,000 and then 2,000,000 JSON rows for a model of 100 classes."""
    path = f"{upload_model(api, fit_classifier())}/predict"
    bodies = [json.dumps({"rows": [{"x": 0.5}] * count}).encode() for count in (200_000, 2_000_000)]
    return lambda: [
        outcome
        for body in bodies
        for outcome in send_request(api, "POST", path, content=body, headers=JSON_HEADERS)
    ]


def prepare_simulations(server, api):
    """450 simultaneous simulations to time 1e10, whose clients leave."""
    path = f"{upload_model(api, fit_oscillator())}/simulate"
    body = json.dumps({"initial": {"x": 1, "v": 0}, "times": [0, 1e10]})
    return lambda: send_flood(server, api, 450, "POST", path, body)


def prepare_edges(server, api):
    """One edge, and then the plot, of the largest network."""
    path = upload_model(api, fit_large_network())
    return lambda: [
        outcome
        for route in ("edges?limit=1", "plots/network")
        for outcome in send_request(api, "GET", f"{path}/{route}")
    ]


def prepare_streams(server, api):
    """400 unread event streams on an active run with 30,000 stored steps."""
    from sqlalchemy import insert

    from kan_store.tables import Step

    dataset = api.upload(pd.DataFrame({"x": range(50), "y": range(50)}))
    run_id = api.submit(dataset, REGRESSION_TASK)["id"]
    step = {"run_id": run_id, "stage": "training", "seconds": 1 / 3, "train_loss": 1 / 7}
    with server.store.database.write() as session:
        session.execute(insert(Step), [step | {"step": number} for number in range(1, 30_001)])
    return lambda: send_flood(server, api, 400, "GET", f"/v1/runs/{run_id}/events")


SCENARIOS = {
    "parquet": prepare_parquet,
    "nulls": prepare_nulls,
    "rows": prepare_rows,
    "simulations": prepare_simulations,
    "edges": prepare_edges,
    "streams": prepare_streams,
}
