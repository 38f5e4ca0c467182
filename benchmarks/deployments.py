"""Temporary deployments for the benchmarks that measure the service.

The service needs Python 3.14, while every benchmark module must be importable on 3.12. Benchmarks
therefore import the service's packages, and the test helpers that use them, inside functions.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path

BACKENDS = ("embedded", "servers")
"""SQLite in the home directory, or new PostgreSQL and Redis servers."""


@contextmanager
def create_deployment(backend="embedded", environment=None, **settings):
    """Yield a `Deployment` in a temporary directory. Its processes are killed on exit."""
    from tests.support.deployment import Deployment
    from tests.support.servers import start_backing_services

    with (
        tempfile.TemporaryDirectory() as directory,
        start_backing_services(backend) as urls,
        Deployment(Path(directory), environment, **urls, **settings) as deployment,
    ):
        yield deployment
