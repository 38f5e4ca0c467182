"""An HTTP client with short names for the steps that most tests take."""

import httpx
import pandas as pd


class Api(httpx.Client):
    """Paths are whole, as in `api.get("/v1/runs")`. The helpers assert success and return JSON."""

    def __init__(self, url, key):
        super().__init__(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=240)
        self.url, self.key = url, key

    def json(self, method, path, **options):
        reply = self.request(method, path, **options)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text[:1000]}"
        return reply.json()

    def upload(self, table, name="table.csv"):
        """Upload a DataFrame as CSV, or bytes as they are."""
        content = table.to_csv(index=False).encode() if isinstance(table, pd.DataFrame) else table
        return self.json("POST", "/v1/datasets", files={"file": (name, content)})

    def submit(self, dataset, task, **spec):
        """Submit a run on an uploaded dataset, or on a table that is uploaded first."""
        dataset = dataset if isinstance(dataset, dict) else self.upload(dataset)
        return self.json(
            "POST", "/v1/runs", json={"dataset_id": dataset["id"], "task": task} | spec
        )

    def refresh(self, run):
        return self.json("GET", f"/v1/runs/{run['id']}")

    def wait(self, run):
        """The run once it has ended, in whatever way."""
        while run["status"] in ("queued", "running"):
            run = self.json("GET", f"/v1/runs/{run['id']}", headers={"Prefer": "wait=60"})
        return run

    def train(self, dataset, task, **spec):
        """The run once it has succeeded."""
        run = self.wait(self.submit(dataset, task, **spec))
        assert run["status"] == "succeeded", run["error"]
        return run

    def predict(self, model_id, rows):
        return self.json("POST", f"/v1/models/{model_id}/predict", json={"rows": rows})


def assert_problem(reply, status, code=None):
    """Assert that a reply is this problem document, and return its `detail`."""
    assert reply.status_code == status, reply.text[:1000]
    is_open_inference = reply.url.path.startswith("/v2")
    media_type = "application/json" if is_open_inference else "application/problem+json"
    assert reply.headers["content-type"] == media_type
    assert code in (None, reply.json()["code"]), reply.text
    return reply.json()["detail"]
