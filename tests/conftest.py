"""Session-wide server fixtures, and a deterministic Hypothesis profile."""

import os

import pytest
from hypothesis import HealthCheck, settings

# Test processes share the cores, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "deterministic",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("deterministic")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`kansmith serve` with one slot. Leave it running, and cancel long runs that you start."""
    from tests.support.deployment import Deployment

    with Deployment(tmp_path_factory.mktemp("server"), lease_seconds=60) as deployment:
        deployment.serve()
        yield deployment


@pytest.fixture
def api(server):
    """An API client for a new workspace."""
    with server.workspace() as client:
        yield client


@pytest.fixture(scope="module")
def module_api(server):
    """An API client for a module-scoped workspace, for models that are trained once."""
    with server.workspace() as client:
        yield client


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def s3():
    from tests.support.servers import S3

    with S3() as service, pytest.MonkeyPatch.context() as patch:
        for name, value in service.environment.items():
            patch.setenv(name, value)
        yield service
