"""An SDK client of the shared server, and small models that all these tests share."""

import sys
from typing import NamedTuple

import pytest

from kansmith import Client
from kansmith.cli import main
from tests.support.client_data import (
    DOSE_SETTINGS,
    ODE_SETTINGS,
    PDE_SETTINGS,
    TABLE_SETTINGS,
    make_decay,
    make_doses,
    make_integrals,
    make_oscillator,
    make_table,
)


@pytest.fixture(scope="session")
def workspace(server):
    with server.workspace() as api:
        yield api


@pytest.fixture(scope="session")
def client(workspace):
    with Client(workspace.url, workspace.key) as client:
        yield client


@pytest.fixture(scope="session")
def table_run(client):
    run = client.fit(make_table(), target="y", **TABLE_SETTINGS)
    run.wait()
    return run


@pytest.fixture(scope="session")
def table_model(table_run):
    return table_run.wait()


@pytest.fixture(scope="session")
def formula_run(client):
    frame = make_table().rename(columns={"a": "flow rate", "b": "N"})
    typed = {"expressions": {"y": "p*`flow rate` + q*N**2"}}
    run = client.fit(frame, target="y", formula=typed, **TABLE_SETTINGS)
    run.wait()
    return run


@pytest.fixture(scope="session")
def ode_model(client):
    return client.fit(make_oscillator(), time="t", states=["x", "v"], **ODE_SETTINGS).wait()


@pytest.fixture(scope="session")
def decay_model(client):
    return client.fit(make_decay(), "y", formula="a*exp(-k*t)", sigma={"y": "y_sd"}).wait()


@pytest.fixture(scope="session")
def dose_model(client):
    return client.fit(make_doses(), **DOSE_SETTINGS).wait()


@pytest.fixture(scope="session")
def operator_model(client):
    return client.fit(make_integrals(), "u", sample="sample", coordinates="x", functions="a").wait()


@pytest.fixture(scope="session")
def pde_model(client):
    return client.solve(**PDE_SETTINGS).wait()


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def kansmith(workspace, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("KANSMITH_URL", workspace.url)
    monkeypatch.setenv("KANSMITH_API_KEY", workspace.key)
    monkeypatch.chdir(tmp_path)
    make_table().to_csv("table.csv", index=False)

    def run_command(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["kansmith", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.code == code, result
        return result

    return run_command
