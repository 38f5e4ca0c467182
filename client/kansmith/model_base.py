"""A model's fields, which its groups of methods share."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from kansmith.documents import Document, FitStatistics, Metrics, ModelColumn
from kansmith.errors import KansmithWarning
from kansmith.resources import Resource


class ModelBase(Resource):
    route = "/v1/models"

    task: Document
    parameters: int
    edges: int
    members: int
    network: Document | None
    columns: list[ModelColumn]
    metrics: Metrics
    importance: dict[str, float]
    dynamics: Document | None
    """An ODE model's fitted constants, noise levels and initial hidden states."""
    pde: Document | None
    """A PDE solution's convergence, residuals, error estimate and fitted constants."""
    operator: Document | None
    """An operator's relative error, sensors, components and trunk."""
    fit_statistics: FitStatistics | None
    likelihoods: dict[str, Document]
    """The noise model, loss and down-weighted rows of each target or state."""
    notices: list[str]
    run_id: str | None
    dataset_id: str | None
    parent_id: str | None

    @property
    def is_formula(self) -> bool:
        """Whether the model is closed-form: a formula, or an ODE with only `known` terms."""
        return self.network is None

    def _post_action(self, action: str, fields: Mapping[str, Any]) -> Any:
        body = {name: value for name, value in fields.items() if value is not None}
        path = f"{self._path}/{action}"
        return self._transport.request_json("POST", path, body=body, idempotent=True)


def issue_warnings(messages: Iterable[str]) -> None:
    """Issue the server's warnings at the line that called the calling method."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, KansmithWarning, stacklevel=3)
