"""Check KServe's and MLflow's own clients against a server, and record what they send.

    python -m tests.service.record_client_requests PYTHON

PYTHON is the interpreter of a separate environment with `pip install kserve mlflow`.
"""

import asyncio
import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

OUTPUT_PATH = Path(__file__).with_name("client_requests.json")
RECORDED_HEADERS = ("content-type", "inference-header-content-length")


def describe_request(path, headers, body):
    body = body if isinstance(body, bytes) else body.encode()
    headers = {name: headers[name] for name in RECORDED_HEADERS if name in headers}
    return {"path": path, "headers": headers, "body": base64.b64encode(body).decode()}


async def run_kserve_client(url, key, model_id, rows, expected):
    import httpx
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

    sent, recorded = [], {}

    def authorize(request):
        request.headers["Authorization"] = f"Bearer {key}"
        sent.append(request)
        return request

    async with InferenceRESTClient(RESTConfig(protocol="v2", auth=authorize)) as client:
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, model_id)
        assert not await client.is_model_ready(url, "absent")
        for encoding in ("json", "binary"):
            inputs = []
            for name, datatype in zip(rows, ("FP64", "INT64", "BYTES"), strict=True):
                inputs.append(tensor := InferInput(name, [len(rows)], datatype))
                tensor.set_data_from_numpy(rows[name].to_numpy(), binary_data=encoding == "binary")
            request = InferRequest(model_id, inputs, request_id="1")
            response = await client.infer(url, request, model_id)
            np.testing.assert_allclose(response.outputs[0].as_numpy(), expected)
            recorded[f"kserve {encoding}"] = describe_request(
                "/v2/models/{}/infer", sent[-1].headers, sent[-1].content
            )
        [error] = await asyncio.gather(client.infer(url, request, "absent"), return_exceptions=True)
        assert isinstance(error, httpx.HTTPStatusError)
        assert str(error).startswith("This workspace has no model")
    return recorded


def run_mlflow_client(url, key, model_id, rows, expected):
    import requests
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    # The client takes neither a path nor headers, so both are set on it.
    client, session, sent, recorded = ScoringServerClient("", 0), requests.Session(), [], {}
    client.url_prefix = f"{url}/v1/models/{model_id}"
    session.headers["Authorization"] = f"Bearer {key}"
    session.hooks["response"].append(lambda response, **_: sent.append(response.request))
    requests.post = session.post
    inputs = {
        "DataFrame": rows,
        "unnamed DataFrame": pd.DataFrame(rows.to_numpy()),
        "dict of arrays": {name: column.to_numpy() for name, column in rows.items()},
        "array": rows.to_numpy(),
        "list of records": rows.to_dict("records"),
    }
    for name, data in inputs.items():
        predictions = client.invoke(data, params={}).get_predictions()
        np.testing.assert_allclose(predictions.iloc[:, 0], expected)
        recorded[f"mlflow {name}"] = describe_request(
            "/v1/models/{}/invocations", sent[-1].headers, sent[-1].body
        )
    return recorded


def run_clients():
    url, key, model_id, columns, expected = json.load(sys.stdin)
    arguments = (url, key, model_id, pd.DataFrame(columns), expected)
    recorded = asyncio.run(run_kserve_client(*arguments)) | run_mlflow_client(*arguments)
    OUTPUT_PATH.write_text(json.dumps(recorded, indent=1) + "\n")


def serve_clients(python):
    from tests.service.test_protocols import ROWS
    from tests.support.deployment import Deployment
    from tests.support.table_model import create_served_model

    with tempfile.TemporaryDirectory() as directory, Deployment(Path(directory)) as server:
        server.serve()
        model = create_served_model(api := server.workspace())
        arguments = [api.url, api.key, model.id, ROWS.to_dict("list"), model.expected(ROWS)]
        subprocess.run([python, "-P", __file__], input=json.dumps(arguments), text=True, check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve_clients(sys.argv[1])
    else:
        run_clients()
