"""Each limit is enforced before the request's body is read or its work starts."""

import http.client
import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select

from kan_store.database import database_time
from kan_store.tables import Dataset, Worker
from service import schemas
from tests.support.api import Api, assert_problem
from tests.support.deployment import Deployment
from tests.support.jobs import QUICK, TASK, create_table

LIMITS = {
    "max_json_bytes": 10_000,
    "max_upload_bytes": 2_000_000,
    "max_queued_runs": 3,
    "max_run_seconds": 3600,
    "max_requests_per_second": 20,
}
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An API with low limits and no worker."""
    with Deployment(tmp_path_factory.mktemp("limits"), **LIMITS) as deployment:
        deployment.store.migrate()
        deployment.serve("api")
        yield deployment


def send_headers_only(server, path, headers):
    """Announce a body, send none of it, and read the reply."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, headers=headers)
    reply = connection.getresponse()
    return reply.status, json.load(reply)["code"]


def test_request_is_rejected_before_body_is_read(server, api):
    read_only_key = api.json("POST", "/v1/keys", json={"access": "read"})["key"]
    for key, length, expected in (
        ("unknown", 10, (401, "invalid_key")),
        (read_only_key, 10, (403, "read_only_key")),
        (api.key, 2_000_001, (413, "body_too_large")),
    ):
        headers = {"Authorization": f"Bearer {key}", "Content-Length": str(length)}
        assert send_headers_only(server, "/v1/datasets", headers) == expected


@pytest.mark.parametrize(("path", "limit"), [("/v1/runs", 10_000), ("/v1/datasets", 2_000_000)])
def test_chunked_body_respects_route_limit(api, path, limit):
    chunks = (b"1" * 1000 for _ in range(limit // 1000 + 1))
    assert f"{limit:,}" in assert_problem(api.post(path, content=chunks, headers=JSON_HEADERS), 413)


@pytest.mark.parametrize("body", [b"[" * 2000 + b"]" * 2000, b'{"seed": NaN}', b"{", b'"\xff"'])
def test_deep_or_malformed_json_is_rejected(api, body):
    assert_problem(api.post("/v1/runs", content=body, headers=JSON_HEADERS), 422, "invalid_json")


def test_form_content_type_is_415(api):
    assert "application/json" in assert_problem(api.post("/v1/runs", data={"a": "1"}), 415)


@pytest.mark.slow
def test_queue_limit_is_per_workspace_and_atomic(server, api):
    body = {"dataset_id": api.upload(create_table())["id"], "task": TASK}
    assert_problem(api.post("/v1/comparisons", json=body), 429, "too_many_queued_runs")
    queued = [api.json("POST", "/v1/runs", json=body) for _ in range(3)]
    refused = api.post("/v1/runs", json=body)
    assert "limit is 3" in assert_problem(refused, 429, "too_many_queued_runs")
    assert refused.headers["retry-after"]
    server.workspace().submit(create_table(), TASK)
    api.json("POST", f"/v1/runs/{queued[0]['id']}/cancel")
    api.json("POST", "/v1/runs", json=body)


def test_page_ends_early_at_byte_limit(server, api, monkeypatch):
    ids = [api.upload(create_table())["id"] for _ in range(3)]
    monkeypatch.setattr(schemas, "MAX_PAGE_BYTES", 100)
    query, pages = select(Dataset).where(Dataset.id.in_(ids)), []
    with server.store.database.read() as session:
        for after in (None, ids[2], ids[1]):
            page = schemas.PageParameters(100, after).fetch_page(session, query)
            pages.append(([row.id for row in page.data], page.has_more))
    assert pages == [([ids[2]], True), ([ids[1]], True), ([ids[0]], False)]


def test_max_seconds_above_server_limit_is_rejected(api):
    body = {"dataset_id": api.upload(create_table())["id"], "task": TASK}
    reply = api.post("/v1/runs", json=body | {"training": {"max_seconds": 3601}})
    assert "3600" in assert_problem(reply, 422, "run_too_long")


def test_rate_limit_is_per_workspace(server, api):
    other = server.workspace()
    replies = (api.get("/v1/nothing") for _ in range(5_000))
    assert_problem(
        next(reply for reply in replies if reply.status_code != 404), 429, "too_many_requests"
    )
    assert other.get("/v1/runs").is_success


def test_auto_device_selects_gpu_for_large_runs(server, api):
    dataset = api.upload(create_table(1000))
    large = {"network": {"layers": [{"kind": "add", "width": 200}] * 2 + [{"kind": "add"}]}}
    assert api.submit(dataset, TASK, **large)["device"] == "cpu"
    with server.store.database.write() as session:
        for device in ("cpu", "cuda"):
            session.add(Worker(host="node", device=device, slots=2, lease=database_time() + 600))
    assert api.submit(dataset, TASK, **large)["device"] == "cuda"
    assert api.submit(dataset, TASK, **QUICK)["device"] == "cpu"
    with server.workspace() as other:
        assert [other.submit(create_table(n), TASK)["device"] for n in (20_000, 200)] == [
            "cuda",
            "cpu",
        ]
    listed = api.json("GET", "/v1/workers")["data"]
    assert [(each["device"], each["slots"]) for each in listed] == [("cuda", 2), ("cpu", 2)]


def test_metrics_require_operator_key_and_count_requests(server, api):
    def read_metric(name, **labels):
        families = text_string_to_metric_families(operator.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    operator = Api(server.url, server.key)
    assert_problem(httpx.get(f"{server.url}/metrics"), 401)
    assert_problem(api.get("/metrics"), 403, "operator_key_required")
    queued = read_metric("kansmith_runs", status="queued")
    api.submit(create_table(), TASK)
    assert read_metric("kansmith_runs", status="queued") == queued + 1
    assert read_metric("kansmith_queue_seconds") > 0
    api.get("/v1/runs/one")
    api.get("/v1/runs/two")
    assert (
        read_metric("kansmith_request_seconds_count", route="/v1/runs/{run_id}", status="404") == 2
    )
