"""A migrated store on each database, and settings for each kind of file storage."""

import pytest

from tests.support.deployment import create_store


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    settings = {}
    if request.param == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
    store = create_store(tmp_path, **settings)
    yield store
    store.database.engine.dispose()


@pytest.fixture(params=["directory", "s3"])
def storage_url(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").create_bucket()
    return (tmp_path / "a directory").as_uri()
