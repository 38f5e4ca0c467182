"""Sign-in links, and the dashboard's files."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy import update

from kan_store.tables import Key, utc_now
from service.server import build_startup_message
from tests.support.api import Api, assert_problem


@pytest.fixture(scope="module")
def anonymous_client(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


def create_ticket(api):
    return api.json("POST", "/v1/sign-in-links")["path"].removeprefix("/#ticket=")


def redeem_ticket(anonymous_client, ticket):
    return anonymous_client.post("/sign-in", headers={"Ticket": ticket})


def test_concurrent_redemptions_issue_one_key(api, anonymous_client, server):
    dataset, ticket = api.upload(b"a,b\n1,2\n"), create_ticket(api)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: redeem_ticket(anonymous_client, ticket), range(6)))
    assert sorted(reply.status_code for reply in replies) == [201] + [401] * 5
    key = next(reply.json()["key"] for reply in replies if reply.is_success)
    with Api(server.url, key) as browser:
        assert browser.json("GET", "/v1/datasets")["data"] == [dataset]
    assert not any(secret in server.log.read_text() for secret in (api.key, ticket, key))


def test_tickets_and_keys_are_not_interchangeable(api, anonymous_client):
    ticket = create_ticket(api)
    assert ticket not in api.key
    assert_problem(
        anonymous_client.get("/v1/runs", headers={"Authorization": f"Bearer {ticket}"}), 401
    )
    assert_problem(redeem_ticket(anonymous_client, api.key), 401, "invalid_ticket")


def test_expired_link_is_rejected(api, anonymous_client, server):
    ticket = create_ticket(api)
    stored = api.json("GET", "/v1/keys")["data"][0]
    with server.store.database.write() as session:
        session.execute(update(Key).where(Key.id == stored["id"]).values(expires_at=utc_now()))
    assert_problem(redeem_ticket(anonymous_client, ticket), 401, "invalid_ticket")


def test_revoking_key_revokes_its_links_and_browser_keys(api, anonymous_client, server):
    issuer = api.json("POST", "/v1/keys", json={})
    with Api(server.url, issuer["key"]) as client:
        unused_ticket = create_ticket(client)
        browser_key = redeem_ticket(anonymous_client, create_ticket(client)).json()["key"]
    api.delete(f"/v1/keys/{issuer['id']}")
    assert_problem(redeem_ticket(anonymous_client, unused_ticket), 401, "invalid_ticket")
    with Api(server.url, browser_key) as browser:
        assert_problem(browser.get("/v1/runs"), 401, "invalid_key")


def test_link_cannot_escalate_access_or_lifetime(api, anonymous_client, server):
    with Api(server.url, api.json("POST", "/v1/keys", json={"access": "read"})["key"]) as reader:
        key = redeem_ticket(anonymous_client, create_ticket(reader)).json()["key"]
    with Api(server.url, key) as browser:
        assert_problem(browser.post("/v1/datasets", content=b"a\n1\n"), 403, "read_only_key")
        assert_problem(browser.post("/v1/sign-in-links"), 403, "expiring_key")


def test_content_security_policy_and_asset_paths(anonymous_client):
    page = anonymous_client.get("/")
    policy = dict(
        part.split(" ", 1) for part in page.headers["content-security-policy"].split("; ")
    )
    assert (policy["default-src"], policy["script-src"]) == ("'none'", "'self'")
    for address in re.findall(r'(?:src|href)="([^"#]+)"', page.text):
        assert anonymous_client.get(f"/{address}").status_code == 200
    assert_problem(anonymous_client.get("/assets/..%2F__init__.py"), 404)


def test_startup_message_has_link_only_on_terminal(anonymous_client, server):
    message = build_startup_message(server.store, server.url, server.key, private=True)
    assert server.key not in message
    assert (
        redeem_ticket(anonymous_client, re.search(r"/#ticket=(\w+)", message)[1]).status_code == 201
    )
    redirected = server.log.read_text()
    assert "kansmith dashboard" in redirected
    assert "ticket=" not in redirected
