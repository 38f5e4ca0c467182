"""A deployment for fault injection, and the check that a fault did not change a run's result."""

import psutil

from kan_store.tables import Model, Run
from tests.support.deployment import Deployment
from tests.support.jobs import TASK, create_adam_settings, create_table
from tests.support.rows import fetch_rows
from tests.support.waiting import wait_until

LONG = create_adam_settings(2_000)
"""Long enough to be interrupted after its first checkpoint."""


def find_training_child(process):
    """Wait for a training child among the descendants of `process`, and return it."""

    def find_child():
        try:
            processes = process.children(recursive=True)
            return next((each for each in processes if "worker.child" in each.cmdline()), None)
        except psutil.NoSuchProcess:
            return None

    return wait_until(find_child)


class Cluster(Deployment):
    """Leases and checkpoints are short, so that recovery is quick."""

    def __init__(self, directory, **settings):
        defaults = {"lease_seconds": 2, "checkpoint_seconds": 0.05, "warm_up": False}
        super().__init__(directory, **defaults | settings)

    def connect(self):
        """Create a workspace, and train the reference run without faults."""
        self.api = self.workspace()
        self.dataset = self.api.upload(create_table())
        self._references = {}
        self._get_reference(LONG)

    def submit(self, settings=LONG):
        return self.api.submit(self.dataset, TASK, **settings)

    def start_and_suspend_run(self, process):
        """Start a run, and freeze the child below `process` once it has saved a checkpoint."""
        run = self.submit()
        wait_until(lambda: self.fetch_run(run).checkpoint, interval=0.005)
        (child := find_training_child(process)).suspend()
        assert self.fetch_run(run).status == "running"
        return run, child

    def fetch_run(self, run):
        return fetch_rows(self.store, Run, Run.id == run["id"])[0]

    def get_blob_directory(self, kind):
        return self.store.blobs.directory / fetch_rows(self.store, Run)[0].workspace_id / kind

    def has_logged(self, message, run):
        return f'"{message}","run_id":"{run["id"]}"' in self.log.read_text()

    def assert_ends_once(self, run, settings=LONG):
        """Assert one model and no duplicate step, both equal to those of a run without faults."""
        run = self.api.wait(run)
        assert run["status"] == "succeeded", run["error"]
        models = fetch_rows(self.store, Model, Model.run_id == run["id"])
        assert [model.id for model in models] == [run["model_id"]]
        assert self._fetch_outcome(run) == self._get_reference(settings)
        return run

    def _get_reference(self, settings):
        if (key := repr(settings)) not in self._references:
            self._references[key] = self._fetch_outcome(
                self.api.train(self.dataset, TASK, **settings)
            )
        return self._references[key]

    def _fetch_outcome(self, run):
        steps = self.api.json("GET", f"/v1/runs/{run['id']}/metrics")["data"]
        predictions = self.api.predict(run["model_id"], create_table().head().to_dict("records"))
        return [(step["step"], step["train_loss"]) for step in steps], predictions
