"""The script in docker-compose.upgrade.yml, run on a database that holds a release's data.

OLD_POSTGRES_BIN names the directory of the older version's programs. Without it, both sides of
the upgrade use the version on PATH.
"""

import os
import shutil
import subprocess
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

from kan_store.backup import restore_backup
from tests.deployment.generate_stored_home import ARCHIVE_DIRECTORY
from tests.support.compose import load_compose_project
from tests.support.deployment import Deployment
from tests.support.servers import Postgres, find_program

UPGRADE_FILE = "docker-compose.upgrade.yml"


def read_all_rows(url):
    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        query = sql.SQL("SELECT t::text FROM {} t")
        return {
            name: sorted(connection.execute(query.format(sql.Identifier(name))))
            for (name,) in tables.fetchall()
        }


def run_upgrade_script(service, old_server, **overrides):
    volume = old_server.directory / "data"
    environment = service["environment"] | {
        "PATH": f"{Path(find_program('initdb')).resolve().parent}{os.pathsep}{os.defpath}",
        "PGDATA": str(volume / "18/docker"),
        "PGPORT": str(old_server.port),
        "OLD_HOST": "127.0.0.1",
        "OLD_PGDATA": str(volume),
    }
    options = {"user": old_server.user, "cwd": volume, "capture_output": True, "text": True}
    return subprocess.run(service["command"], env=environment | overrides, **options)


def test_upgrade_file_matches_compose_file(tmp_path):
    project = load_compose_project(tmp_path)
    upgrade_project = load_compose_project(tmp_path, file_name=UPGRADE_FILE)
    assert upgrade_project["volumes"]["postgres"] == project["volumes"]["postgres"]
    for key in ("image", "volumes"):
        assert upgrade_project["services"]["upgrade"][key] == project["services"]["postgres"][key]


@pytest.mark.slow
def test_upgrade_preserves_all_rows(tmp_path):
    service = load_compose_project(tmp_path, file_name=UPGRADE_FILE)["services"]["upgrade"]
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "0.1.0.zip", tmp_path / "backup")
    with Postgres(os.environ.get("OLD_POSTGRES_BIN")) as old_server, Postgres() as new_server:
        store = Deployment(tmp_path, database_url=old_server.create_database("kansmith")).store
        store.migrate()
        restore_backup(tmp_path / "backup", store)
        expected_rows = read_all_rows(old_server.build_url("kansmith"))
        assert expected_rows["models"]
        upgraded_directory = old_server.directory / "data/18/docker"

        assert run_upgrade_script(service, old_server, PGPASSWORD="wrong").returncode != 0
        assert not upgraded_directory.exists()
        for _ in range(2):  # The second run must change nothing.
            result = run_upgrade_script(service, old_server)
            assert result.returncode == 0, result.stderr
        assert read_all_rows(old_server.build_url("kansmith")) == expected_rows

        new_server.stop()
        shutil.rmtree(new_server.directory / "data")
        upgraded_directory.rename(new_server.directory / "data")
        new_server.start()
        assert read_all_rows(new_server.build_url("kansmith")) == expected_rows
