"""The SDK calls every route in the OpenAPI document, and names only fields that the server has."""

import re
from typing import get_type_hints

import pytest

import kansmith
from kansmith import documents, options
from kansmith.job_bodies import SHORTHANDS
from kansmith.predictions import OptimizationOptions
from kansmith.simulations import SimulationOptions
from tests.support.client_data import ONE_LAYER, TABLE_SETTINGS, make_table, raises_code

EXCLUDED_ROUTES = re.compile(r"/v2.*|.*/invocations|/healthz|/metrics|/sign-in")
"""Open Inference and MLflow clients, probes, Prometheus and the dashboard."""

TASK_FIELDS_WITHOUT_KEYWORD = {"kind", "target", "targets", "skipped", "field"}

SCHEMAS = {
    kansmith.Comparison: "ComparisonReply",
    kansmith.Dataset: "DatasetReply",
    kansmith.Formula: "FormulaReply",
    kansmith.Model: "ModelReply",
    kansmith.Optimum: "Optimum",
    kansmith.Run: "RunReply",
    kansmith.Simulation: "Simulation",
    documents.Alias: "AliasReply",
    documents.CrossValidation: "CrossValidation",
    documents.Estimate: "Estimate",
    documents.FitStatistics: "FitStatistics",
    documents.Metrics: "Metrics",
    documents.ModelColumn: "ModelColumn",
    documents.NewKey: "NewKey",
    documents.ParameterCount: "ParameterCount",
    documents.Preview: "Preview",
    documents.Result: "Result",
    documents.Scores: "Scores",
    documents.StepMetrics: "StepMetrics",
    documents.Worker: "WorkerReply",
}


@pytest.fixture(scope="module")
def openapi(workspace):
    return workspace.json("GET", "/openapi.json")


def get_schema_fields(openapi, *schemas):
    return {name for s in schemas for name in openapi["components"]["schemas"][s]["properties"]}


def call_training_routes(client):
    dataset = client.upload(make_table())
    assert dataset.refresh().head(3).shape == (3, 3)
    assert dataset.download("csv").count(b"\n") == 201
    count = client.count_parameters([ONE_LAYER], inputs=2, outputs=1)[0]
    assert dataset.preview("y", network=ONE_LAYER).count.parameters == count.parameters == 12
    run = dataset.fit("y", **TABLE_SETTINGS)
    model = run.wait()
    assert run.cancel().status == "succeeded"
    assert len(list(run.events())) == len(run.steps()) + 1
    comparison = dataset.compare("y", networks=[ONE_LAYER], seeds=1, training={"max_steps": 5})
    assert comparison.wait().refresh().cancel().results[0].parameters == 12
    assert client.comparisons.from_runs([run]).csv().startswith("label,")
    assert comparison.plot().data.count(b"<svg") == run.plot().data.count(b"<svg") == 1
    assert model.plot("fit", format="png").data.startswith(b"\x89PNG")
    collections = (client.comparisons, client.runs, client.models, client.datasets)
    for resource, collection in zip((comparison, run, model, dataset), collections, strict=True):
        assert resource in collection.list()
        resource.delete()
        assert resource not in collection


def call_model_routes(client, model, ode, formula):
    assert len(model.predict(make_table(3) / 2)) == 3
    assert len(model.diagram().layers[0].edges) == 2
    assert [m.id for m in model.fit(training={"max_steps": 2}).wait().history()][1:] == [model.id]
    assert client.models.upload(model.download()).parameters == model.parameters
    assert b"def predict" in model.export("numpy")
    assert set(formula.formula().expressions) == {"y"}
    start = {"x": 0.5, "v": 0.5}
    assert ode.simulate(start, [0, 1]).states == ode.simulate_many([start], [0, 1])[0].states
    assert list(ode.rates(start)) == ["x", "v"]
    assert "<img" in model.plot()._repr_html_()
    with raises_code("wrong_model_kind"):
        model.plot("trajectories")
    for kind in ("samples", "solution", "residual"):
        with raises_code("wrong_model_kind"):
            model.plot(kind)
    assert formula.plot(x="N", format="pdf").data.startswith(b"%PDF")
    assert formula.report().html.count("<html") == 1
    assert formula.scores().rows == len(formula.residuals()) == 200
    assert formula.optimize(maximize="y").at_bounds == ["flow rate", "N"]


def call_workspace_routes(client, model):
    assert (
        client.aliases.set("covered", model)
        == client.aliases.get("covered")
        in client.aliases.list()
    )
    assert client.models.get("covered") == model
    client.aliases.delete("covered")
    key = client.keys.create(access="read")
    client.keys.revoke(key.id)
    assert client.keys.list()[0].revoked_at
    assert len(client.workers()) == client.readiness().workers
    assert client.dashboard_link().startswith(f"{client.url}/#")


def test_sdk_calls_every_route(client, openapi, table_model, ode_model, formula_run):
    sent_requests = []
    hooks = client._transport._http.event_hooks["request"]
    hooks.append(lambda request: sent_requests.append(f"{request.method} {request.url.path}"))
    try:
        call_training_routes(client)
        call_model_routes(client, table_model, ode_model, formula_run.formula_model())
        call_workspace_routes(client, table_model)
    finally:
        hooks.clear()
    routes = [
        f"{method.upper()} {path}"
        for path, methods in openapi["paths"].items()
        if not EXCLUDED_ROUTES.fullmatch(path)
        for method in methods
    ]
    patterns = {route: re.compile(re.sub(r"\{\w+\}", "[^/]+", route)) for route in routes}
    assert [
        route for route in routes if not any(map(patterns[route].fullmatch, sent_requests))
    ] == []


@pytest.mark.parametrize("kind", SCHEMAS, ids=SCHEMAS.values())
def test_typed_fields_exist_in_schema(openapi, kind):
    assert set(get_type_hints(kind)) - {"route"} <= get_schema_fields(openapi, SCHEMAS[kind])


def test_typed_options_match_schema(openapi):
    task = get_schema_fields(openapi, *(s for s in openapi["components"]["schemas"] if "Task" in s))
    for typed, schema in [
        (options.RunSettings, "RunRequest"),
        (options.ComparisonSettings, "ComparisonRequest"),
    ]:
        accepted_fields = get_schema_fields(openapi, schema) - {"dataset_id", "parent_model_id"}
        keywords = set(get_type_hints(typed)) - {"idempotency_key", *SHORTHANDS}
        assert keywords - task == accepted_fields - task
    assert task - set(get_type_hints(options.TaskSettings)) == TASK_FIELDS_WITHOUT_KEYWORD
    simulation = get_schema_fields(openapi, "SimulationSpec") - {"initial", "times", "history"}
    assert set(get_type_hints(SimulationOptions)) == simulation
    optimization = get_schema_fields(openapi, "OptimizationSpec")
    assert set(get_type_hints(OptimizationOptions)) == optimization
    reading = get_schema_fields(openapi, "ReadAs") - {"compression", "sheets"}
    assert set(get_type_hints(options.ReadOptions)) == reading
