"""The Python SDK for a Kansmith server.

model = Client().fit(frame, target="y").wait()
model.predict(frame)
"""

from kansmith.client import Client
from kansmith.comparisons import Comparison
from kansmith.datasets import Dataset
from kansmith.errors import (
    KansmithError,
    KansmithWarning,
    RequestRefused,
    RunCanceled,
    RunFailed,
    ServerUnavailable,
    WaitTimeout,
)
from kansmith.formulas import Formula
from kansmith.models import Model
from kansmith.pictures import Picture, Report
from kansmith.predictions import Optimum
from kansmith.runs import Event, Run
from kansmith.simulations import Simulation

__all__ = [
    "Client",
    "Comparison",
    "Dataset",
    "Event",
    "Formula",
    "KansmithError",
    "KansmithWarning",
    "Model",
    "Optimum",
    "Picture",
    "Report",
    "RequestRefused",
    "Run",
    "RunCanceled",
    "RunFailed",
    "ServerUnavailable",
    "Simulation",
    "WaitTimeout",
]
