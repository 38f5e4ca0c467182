"""The wheels are complete, and the CLI works in any directory without a running server."""

import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.client_data import make_table
from tests.support.deployment import Deployment

ROOT = Path(__file__).parents[2]


def build_wheel(project, directory):
    """Build the project's wheel and open it."""
    code = f"from hatchling.build import build_wheel; build_wheel({str(directory)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)
    return zipfile.ZipFile(next(directory.glob("*.whl")))


def test_wheel_contains_migrations_dashboard_and_sdk(tmp_path):
    files = [*ROOT.glob("migrations/**/*.py"), *ROOT.glob("service/dashboard/assets/**/*.*")]
    expected_files = {file.relative_to(ROOT).as_posix() for file in files}
    assert {"migrations/env.py", "service/dashboard/assets/index.html"} < expected_files
    with build_wheel(ROOT, tmp_path) as wheel:
        assert expected_files | {"kansmith/py.typed", "kansmith/cli/server.py"} <= set(
            wheel.namelist()
        )


def test_client_wheel_matches_version_and_excludes_torch(tmp_path):
    full_project, client_project = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, ROOT / "client")
    )
    assert client_project["version"] == full_project["version"]
    assert set(client_project["dependencies"]) < {
        d for d in full_project["dependencies"] if "torch" not in d
    }
    with build_wheel(ROOT / "client", tmp_path) as wheel:
        top_level_names = {
            name.partition("/")[0] for name in wheel.namelist() if ".dist-info" not in name
        }
    assert top_level_names == {"kansmith"}


@pytest.mark.slow
def test_temporary_server_ignores_modules_in_working_directory(tmp_path):
    (tmp_path / "migrations").mkdir()
    for name in ("service.py", "worker.py", "migrations/__init__.py", "migrations/env.py"):
        (tmp_path / name).write_text("raise SystemExit('The user\\'s own file was run.')")
    make_table().to_csv(tmp_path / "table.csv", index=False)
    deployment = Deployment(tmp_path)
    fitted = deployment.run("fit", "table.csv", "-t", "y", "--layers", "add", "--json")
    assert fitted.returncode == 0, fitted.stderr
    predicted = deployment.run("predict", json.loads(fitted.stdout)["model_id"], "a=0.5", "b=0.5")
    assert float(predicted.stdout.removeprefix("y = ")) == pytest.approx(1.75, abs=0.05)
