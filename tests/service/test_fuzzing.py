"""Schemathesis finds no 500. It runs on PostgreSQL, the stricter database, and on real ids."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode

from tests.support.deployment import Deployment
from tests.support.workspaces import is_reference, populate_workspace

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))
"""For each operation."""


@pytest.fixture
def populated_workspace(tmp_path, postgres):
    with Deployment(tmp_path, database_url=postgres.create_database(), warm_up=False) as deployment:
        deployment.store.migrate()
        worker = deployment.start("worker")
        deployment.serve("api")
        api = deployment.workspace()
        ids = populate_workspace(api)
        worker.terminate()  # Whatever is submitted from here on is checked, but not trained.
        yield api, ids


def substitute_real_ids(values, ids):
    if not isinstance(values, dict):
        return values
    return {
        name: ids[name] if is_reference(name) and name in ids else value
        for name, value in values.items()
    }


@pytest.mark.slow
def test_generated_requests_cause_no_server_error(populated_workspace):
    api, ids = populated_workspace
    schema = schemathesis.openapi.from_url(f"{api.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda each: each.method.upper() == "DELETE"):
        modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
        @given(modes[0] | modes[1])
        def check_case(case):
            for real in (False, True):
                if real:
                    case.path_parameters = substitute_real_ids(case.path_parameters, ids)
                    case.body = substitute_real_ids(case.body, ids)
                case.headers = {
                    **(case.headers or {}),
                    "Prefer": "",
                    "Authorization": f"Bearer {api.key}",
                }
                reply = case.call(timeout=200)
                assert reply.status_code < 500, case.as_curl_command()

        check_case()
