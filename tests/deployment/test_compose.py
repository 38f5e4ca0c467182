"""The compose file and the Dockerfile, validated and then run as local processes."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.api import Api
from tests.support.compose import ROOT, SECRETS, load_compose_project, run_compose_config
from tests.support.deployment import KANSMITH, Deployment
from tests.support.jobs import QUICK, TASK, create_table
from tests.support.servers import PASSWORD, Redis, find_program
from tests.support.waiting import wait_until

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("missing", SECRETS)
def test_secrets_have_no_defaults(tmp_path, missing):
    result = run_compose_config(tmp_path, {k: v for k, v in SECRETS.items() if k != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_only_api_is_published_on_loopback(tmp_path):
    services = load_compose_project(tmp_path)["services"]
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert [(name, port["host_ip"]) for name, (port,) in published.items()] == [
        ("api", "127.0.0.1")
    ]


def test_restart_policies_health_checks_and_gpu_reservation(tmp_path):
    services = load_compose_project(tmp_path)["services"]
    for name, service in services.items():
        assert name == "migrate" or (
            service["restart"] == "unless-stopped" and service["healthcheck"]
        )
        assert "container_name" not in service  # It would stop --scale.
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in DOCKERFILE
    (device,) = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])


@pytest.mark.slow
def test_service_commands_train_and_predict_with_s3_storage(tmp_path, postgres, s3):
    variables = SECRETS | s3.environment | {"KANSMITH_STORAGE_URL": s3.create_bucket()}
    declared = load_compose_project(tmp_path, variables)["services"]
    assert declared["postgres"]["environment"]["POSTGRES_PASSWORD"] == PASSWORD
    postgres.create_database(declared["postgres"]["environment"]["POSTGRES_DB"])
    with Redis(declared["redis"]["command"][1:]) as redis, Deployment(tmp_path) as deployment:
        # Replace only the addresses and paths that are specific to containers.
        text = json.dumps(declared)
        for container_value, local_value in {
            "@postgres:5432": f"@127.0.0.1:{postgres.port}",
            "@redis:6379": f"@127.0.0.1:{redis.port}",
            '"5432"': f'"{postgres.port}"',
            "-p 6379": f"-p {redis.port}",
            '"0.0.0.0", "--port", "8000"': f'"127.0.0.1", "--port", "{deployment.port}"',
            "127.0.0.1:8000/": f"127.0.0.1:{deployment.port}/",
            "/tmp/heartbeat": str(tmp_path / "heartbeat"),
        }.items():
            assert container_value in text
            text = text.replace(container_value, local_value)
        services = json.loads(text)

        def start_service(name):
            # Separate homes, so that the services share only the three URLs.
            environment = services[name]["environment"] | {"KANSMITH_HOME": str(tmp_path / name)}
            return deployment.start(*services[name]["command"][1:], **environment)

        assert start_service("migrate").wait() == 0, deployment.log.read_text()
        assert not is_healthy(services["worker"])
        start_service("api")
        start_service("worker")
        for name in ("postgres", "redis", "api", "worker"):
            wait_until(lambda name=name: is_healthy(services[name]), interval=0.5)

        api = Api(deployment.url, SECRETS["KANSMITH_API_KEY"])
        run = api.train(create_table(), TASK, **QUICK)
        assert api.predict(run["model_id"], [{"a": 0, "b": 0}])["predictions"]
        assert redis.create_client().config_get("appendonly") == {"appendonly": "yes"}
        assert not (tmp_path / "worker").exists()


def test_no_two_services_build_the_same_tag(tmp_path):
    services = load_compose_project(tmp_path)["services"]
    tags = [service.get("image", name) for name, service in services.items() if "build" in service]
    assert len(set(tags)) == len(tags) > 1


@pytest.mark.slow
def test_default_image_command_serves_from_the_volume(tmp_path):
    (volume,) = re.findall(r"^VOLUME (\S+)", DOCKERFILE, re.MULTILINE)
    assert re.findall(r"KANSMITH_HOME=(\S+)", DOCKERFILE) == [volume]
    last_command = re.findall(r"^CMD (.+)", DOCKERFILE, re.MULTILINE)[-1]
    with Deployment(tmp_path, warm_up=False) as deployment:
        local_values = {"0.0.0.0": "127.0.0.1", "8000": str(deployment.port)}
        _, *arguments = (local_values.get(word, word) for word in json.loads(last_command))
        process = deployment.start(*arguments)
        wait_until(lambda: process.poll() is not None or (deployment.home / "url").exists())
        assert process.poll() is None, deployment.log.read_text()
        with Api(deployment.url, deployment.key) as api:
            api.train(create_table(), TASK, **QUICK)
        assert (deployment.home / "kansmith.db").exists()


def is_healthy(service):
    kind, *command = service["healthcheck"]["test"]
    directories = [
        Path(KANSMITH).parent,
        Path(find_program("pg_isready")).parent,
        os.environ["PATH"],
    ]
    environment = (
        os.environ | service["environment"] | {"PATH": os.pathsep.join(map(str, directories))}
    )
    result = subprocess.run(
        command, shell=kind == "CMD-SHELL", env=environment, capture_output=True
    )
    return result.returncode == 0
