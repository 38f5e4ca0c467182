"""Kansmith as a learner: default settings, through the HTTP API of a temporary server."""

from contextlib import contextmanager

import numpy as np

from benchmarks.deployments import create_deployment
from tests.support.waiting import wait_until


class ServiceLearner:
    def __init__(self, api):
        self.api = api

    def fit_regression(self, frame, target):
        model_id = self.api.train(frame, {"kind": "regression", "targets": [target]})["model_id"]

        def predict(inputs):
            rows = inputs.astype(object).where(inputs.notna(), None).to_dict("records")
            return [row[target] for row in self.api.predict(model_id, rows)["predictions"]]

        return predict

    def find_formula(self, frame, target):
        run = self.api.train(frame, {"kind": "regression", "targets": [target]}, formula=True)
        if model_id := run["formula_model_id"]:
            return self.api.json("GET", f"/v1/models/{model_id}/formula")["expressions"][target]
        return None

    def fit_dynamics(self, frame, states, **spec):
        task = {"kind": "ode", "time": "t", "states": states}
        if "series" in frame:
            task["series"] = "series"
        run = self.api.train(frame, task, **spec)

        def simulate(initial_state, times):
            initial = dict(zip(states, initial_state.tolist(), strict=True))
            body = {"initial": initial, "times": times.tolist()}
            response = self.api.json("POST", f"/v1/models/{run['model_id']}/simulate", json=body)
            if response["status"] != "completed":
                return None
            return np.column_stack([response["states"][name] for name in states])

        return simulate


@contextmanager
def start_service_learner():
    """Start a server with one single-threaded worker, and wait until its kernels are loaded."""
    with create_deployment() as deployment:
        deployment.serve()
        with deployment.workspace() as api:
            wait_until(lambda: api.json("GET", "/readyz")["workers"], timeout=900, interval=0.2)
            yield ServiceLearner(api)
