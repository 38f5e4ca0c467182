"""Resolve the repository's compose files with `docker compose config`, which needs no daemon."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support.servers import PASSWORD, find_program

ROOT = Path(__file__).parents[2]
SECRETS = {
    "POSTGRES_PASSWORD": PASSWORD,
    "REDIS_PASSWORD": PASSWORD,
    "KANSMITH_API_KEY": secrets.token_hex(32),
}


def run_compose_config(directory, variables, file_name="docker-compose.yml"):
    """Run `config` on a copy of the file in `directory`, with `variables` as its .env."""
    shutil.copy(ROOT / file_name, directory)
    lines = [f"{name}={value}\n" for name, value in variables.items()]
    (directory / ".env").write_text("".join(lines))
    options = ["--file", file_name, "--profile", "gpu"]
    command = [find_program("docker-compose"), *options, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def load_compose_project(directory, variables=SECRETS, file_name="docker-compose.yml"):
    result = run_compose_config(directory, variables, file_name)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.replace("$$", "$"))  # `config` escapes literal dollar signs.
