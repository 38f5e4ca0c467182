"""Where the SDK sends its key, and what it retries. The servers here are scripted mocks."""

import fcntl
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import batched

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kansmith import Client, RequestRefused, Run, ServerUnavailable, transport
from kansmith.documents import Document
from kansmith.event_streams import parse_events
from tests.support.client_data import raises_code
from tests.support.deployment import find_free_port

EMPTY_PAGE = (200, {"data": [], "has_more": False})
DISCONNECT = None


class ScriptedServer(HTTPServer):
    """Sends its `responses` in order, then empty pages, and records each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses, self.requests = [], []


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append({**self.headers, "path": self.path, "body": body})
        response = self.server.responses.pop(0) if self.server.responses else EMPTY_PAGE
        if response is DISCONNECT:
            return
        status, content, *headers = response
        self.send_response(status)
        kind = "application/problem+json" if "code" in content else "application/json"
        for name, value in [("Content-Type", kind), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    servers = []

    def start_scripted_server(*responses):
        servers.append(server := ScriptedServer())
        server.responses += responses
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start_scripted_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("KANSMITH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KANSMITH_HOME", str(tmp_path))
    (tmp_path / "key").write_text("local-key")
    return tmp_path


@pytest.fixture
def local_server(start_server, home):
    server = start_server()
    with (home / "url").open("w") as file:
        print(server.url, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield server


def make_problem(status, code="busy", *headers):
    return status, {"code": code, "detail": "The explanation."}, *headers


def test_default_client_finds_local_server(server, monkeypatch):
    monkeypatch.setenv("KANSMITH_HOME", str(server.home))
    with Client() as client:
        assert client.url == server.url
        assert client.keys.list()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_local_key_is_sent_to_local_server(local_server, host):
    Client(f"http://{host}:{local_server.server_port}/").runs.list()
    assert local_server.requests[0]["Authorization"] == "Bearer local-key"


def test_local_key_is_not_sent_to_other_url(local_server, start_server, monkeypatch):
    other = start_server()
    with raises_code("no_key"):
        Client(other.url)
    monkeypatch.setenv("KANSMITH_URL", other.url)
    with raises_code("no_key"):
        Client()
    monkeypatch.setenv("KANSMITH_API_KEY", "own-key")
    Client().runs.list()
    assert [request["Authorization"] for request in other.requests] == ["Bearer own-key"]


def test_local_key_is_not_sent_to_reused_port(start_server, home):
    new_owner = start_server()
    (home / "url").write_text(new_owner.url)
    with raises_code("no_server"):
        Client()
    with raises_code("no_key"):
        Client(new_owner.url)


def test_local_key_bypasses_redirects_and_proxies(local_server, start_server, monkeypatch):
    other = start_server()
    monkeypatch.setenv("HTTP_PROXY", other.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    local_server.responses.append((307, "", ("Location", f"{other.url}/v1/runs")))
    with pytest.raises(ServerUnavailable, match="307"):
        Client().runs.list()
    assert other.requests == []


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://127.0.0.1", "http://", "http://a:b"])
def test_malformed_url_is_rejected(url):
    with raises_code("invalid_url"):
        Client(url, "key")


def test_first_connection_failure_is_not_retried():
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(ServerUnavailable, match=url):
        Client(url, "key", retry_seconds=1e6).runs.list()


def test_lost_submission_is_retried_with_same_idempotency_key(start_server):
    dataset = (200, {"id": "ds_1", "columns": []})
    server = start_server(
        dataset, DISCONNECT, (504, "gateway"), (202, {"id": "run_1"}), (202, {"id": "2"})
    )
    dataset = Client(server.url, "key").datasets.get("ds_1")
    assert dataset.fit("y").id == "run_1"
    dataset.fit("y")
    *attempt_keys, second_run = [request["Idempotency-Key"] for request in server.requests[1:]]
    assert attempt_keys == [attempt_keys[0]] * 3
    assert second_run != attempt_keys[0]


def test_upload_retry_resends_whole_file(start_server, tmp_path):
    (file := tmp_path / "table.csv").write_bytes(b"x,y\n1,2\n")
    server = start_server(make_problem(429), DISCONNECT, (201, {"id": "ds_1"}))
    Client(server.url, "key").upload(file)
    assert [request["body"] for request in server.requests] == [file.read_bytes()] * 3
    assert len({request["Idempotency-Key"] for request in server.requests}) == 1


def test_non_idempotent_request_is_retried_only_if_unprocessed(start_server):
    server = start_server(make_problem(503), DISCONNECT)
    with pytest.raises(ServerUnavailable):
        Client(server.url, "key").keys.create()
    assert len(server.requests) == 2


def test_client_error_is_not_retried(start_server):
    server = start_server(make_problem(422, "unknown_column"))
    with pytest.raises(RequestRefused, match="The explanation") as caught:
        Client(server.url, "key").runs.list()
    assert (caught.value.status, caught.value.code, len(server.requests)) == (
        422,
        "unknown_column",
        1,
    )


def test_retry_after_beyond_retry_seconds_raises(start_server):
    server = start_server(make_problem(429, "busy", ("Retry-After", "3600")))
    with pytest.raises(RequestRefused) as caught:
        Client(server.url, "key").runs.list()
    assert caught.value.retry_after == 3600


def test_throttled_request_waits_for_retry_after(start_server, monkeypatch):
    delays = []
    monkeypatch.setattr(transport.time, "sleep", delays.append)
    server = start_server(
        make_problem(429, "server_busy", ("Retry-After", "7")), (201, {"id": "1"})
    )
    assert Client(server.url, "key").keys.create().id == "1"
    assert delays == [pytest.approx(7.1, abs=0.1)]


def test_throttled_wait_ends_with_wait_timeout(start_server):
    server = start_server(make_problem(429, "server_busy", ("Retry-After", "3600")))
    run = Run(Client(server.url, "key")._transport, Document(id="run_1", status="running"))
    with raises_code("wait_timeout"):
        run.wait(timeout=0.01)


@given(st.text(), st.integers(1, 9))
@example("a\u2028b\u2029c\x85d\x0ce", 1)
def test_event_parser_keeps_any_text_across_chunk_boundaries(text, chunk_size):
    stream = f"event: end\ndata: {json.dumps(text, ensure_ascii=False)}\n\n".encode()
    chunks = map(bytes, batched(stream, chunk_size, strict=False))
    assert list(parse_events(chunks)) == [("", "end", text)]


def test_non_api_response_raises(start_server):
    with raises_code("unexpected_reply"):
        Client(start_server((200, "<html>")).url, "key").runs.list()


def test_event_stream_resumes_after_last_complete_step(start_server):
    def format_step(number):
        return f'event: step\nid: {number}\ndata: {{"step": {number}}}\n\n'

    end = 'event: end\ndata: {"id": "run_1", "status": "succeeded"}\n\n'
    server = start_server(
        (200, f": ping\n\n{format_step(1)}{format_step(2)[:-8]}"), (200, format_step(2) + end)
    )
    run = Run(Client(server.url, "key")._transport, Document(id="run_1"))
    assert [event.data.get("step") for event in run.events()] == [1, 2, None]
    assert [request["Last-Event-ID"] for request in server.requests] == ["0", "1"]
    assert run.status == "succeeded"


def test_names_are_escaped_in_paths(start_server):
    server = start_server()
    client = Client(server.url, "key")
    client.aliases.get("../keys?x=1#")
    with pytest.raises(RequestRefused):
        client.aliases.get("..")
    assert [request["path"] for request in server.requests] == ["/v1/aliases/..%2Fkeys%3Fx%3D1%23"]
