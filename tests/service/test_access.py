"""Walk every route of the OpenAPI document with no key, a read-only key and another's ids."""

from dataclasses import dataclass

import httpx
import pytest

from tests.support import operators
from tests.support.api import Api, assert_problem
from tests.support.jobs import ODE_TASK, SHORT, TASK, create_trajectory
from tests.support.workspaces import is_reference, populate_workspace

PUBLIC_PATHS = {"/healthz", "/readyz"}
READ_ONLY_POST_PATHS = {
    "/v1/models/{model_id}/predict",
    "/v1/models/{model_id}/simulate",
    "/v1/models/{model_id}/simulations",
    "/v1/models/{model_id}/rates",
    "/v1/models/{model_id}/scores",
    "/v1/models/{model_id}/optimize",
    "/v1/models/{model_id}/invocations",
    "/v2/models/{model_id}/infer",
    "/v1/parameter-counts",
    "/v1/run-previews",
    "/v1/sign-in-links",
}


@dataclass
class Operation:
    """A request that passes validation, with the location of each id parameter."""

    method: str
    path: str
    query: dict
    body: dict | None
    id_parameters: list[tuple[str, str]]

    def send_request(self, client, ids, **overrides):
        """Take each id from `overrides`, which has a dictionary for each location, or `ids`."""
        values = {"path": {}, "query": {}, "body": {}}
        for location, name in self.id_parameters:
            values[location][name] = overrides.get(location, {}).get(name, ids[name])
        return client.request(
            self.method,
            self.path.format(**values["path"]),
            params=self.query | values["query"],
            json=None if self.body is None else self.body | values["body"],
        )


def read_operation(method, path, definition, schemas):
    def resolve_reference(schema):
        return schemas[schema["$ref"].rpartition("/")[2]] | schema if "$ref" in schema else schema

    query, id_parameters, body = {}, [], None
    for parameter in definition.get("parameters", ()):
        name, choices = parameter["name"], resolve_reference(parameter["schema"]).get("enum")
        if parameter.get("required") and choices:
            query[name], path = choices[0], path.replace(f"{{{name}}}", choices[0])
        elif parameter["in"] == "path" or is_reference(name):
            id_parameters.append((parameter["in"], name))
    if content := definition.get("requestBody", {}).get("content", {}).get("application/json"):
        schema = resolve_reference(content["schema"])
        examples = [each["value"] for each in content.get("examples", {}).values()]
        examples += [content["example"]] if "example" in content else schema.get("examples", [])
        fields = schema.get("properties", {})
        body = examples[0] if examples else {"task": TASK} if "task" in fields else {}
        id_parameters += [("body", name) for name in fields if is_reference(name)]
    return Operation(method.upper(), path, query, body, id_parameters)


@pytest.fixture(scope="module")
def operations(server):
    document = httpx.get(f"{server.url}/openapi.json").json()
    return [
        read_operation(method, path, definition, document["components"]["schemas"])
        for path, methods in document["paths"].items()
        for method, definition in methods.items()
        if path not in PUBLIC_PATHS
    ]


@pytest.fixture(scope="module")
def foreign_ids(module_api):
    return populate_workspace(module_api)


@pytest.mark.parametrize("key", [None, "Bearer unknown", "Basic dXNlcjpwYXNz"])
def test_every_route_requires_key(server, operations, foreign_ids, key):
    assert len(operations) > 40
    with httpx.Client(base_url=server.url, headers={"Authorization": key} if key else {}) as client:
        for operation in operations:
            assert_problem(operation.send_request(client, foreign_ids), 401)
        assert all(client.get(path).is_success for path in PUBLIC_PATHS)


def test_foreign_id_is_404_in_every_parameter(api, operations, foreign_ids):
    table_ids = populate_workspace(api)
    runs = (
        api.train(create_trajectory(), ODE_TASK, **SHORT),
        api.train(operators.make_antiderivatives(), operators.TASK),
    )
    own_ids = [table_ids, *(table_ids | {"model_id": run["model_id"]} for run in runs)]
    for operation in operations:
        for location, name in operation.id_parameters:
            if (operation.method, name) == ("PUT", "name"):
                continue  # Each workspace has aliases of its own, so this would make one.
            for ids in own_ids:
                reply = operation.send_request(api, ids, **{location: {name: foreign_ids[name]}})
                if "wrong_model_kind" not in reply.text:
                    break
            assert reply.status_code == 404, (operation, name, reply.text)
            assert str(foreign_ids[name]).strip("[']") in assert_problem(reply, 404)


def test_lists_exclude_other_workspaces(api, operations, foreign_ids):
    for operation in operations:
        if operation.method == "GET" and "{" not in operation.path and operation.path != "/metrics":
            text = api.get(operation.path).raise_for_status().text
            assert not [id for id in foreign_ids.values() if str(id) in text], operation.path


def test_read_only_key_permissions(module_api, operations, foreign_ids):
    read_only_client = Api(
        module_api.url, module_api.json("POST", "/v1/keys", json={"access": "read"})["key"]
    )
    for operation in operations:
        reply = operation.send_request(read_only_client, foreign_ids)
        if operation.path == "/metrics":
            assert_problem(reply, 403, "operator_key_required")
        elif operation.method == "GET" or operation.path in READ_ONLY_POST_PATHS:
            assert reply.status_code in (200, 201, 404, 422), (operation, reply.text)
        else:
            assert_problem(reply, 403, "read_only_key")


def test_key_secret_is_returned_once_and_revocable(api):
    created = api.json("POST", "/v1/keys", json={"name": "notebook"})
    client = Api(api.url, created["key"])
    listed = client.get("/v1/keys")
    assert listed.json()["data"][0] | {"key": created["key"]} == created
    assert created["key"] not in listed.text
    assert api.delete(f"/v1/keys/{created['id']}").status_code == 204
    assert_problem(client.get("/v1/keys"), 401, "invalid_key")
    assert api.json("GET", "/v1/keys")["data"][0]["revoked_at"]
