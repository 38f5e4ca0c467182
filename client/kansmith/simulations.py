"""An ODE model's trajectories and rates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from kansmith.documents import Document
from kansmith.model_base import ModelBase, issue_warnings
from kansmith.options import JsonObject

if TYPE_CHECKING:
    import pandas as pd


class SimulationOptions(TypedDict, total=False):
    """Settings of a simulation besides its initial state and times."""

    controls: Mapping[str, Sequence[float] | Any]
    """One value for each of the times."""
    tolerance: float
    interval: float
    """A coverage such as 0.9, which adds `lower` and `upper`."""
    include_noise: bool
    """Whether `interval` covers new measurements, rather than the true trajectory."""
    constants: Mapping[str, float]
    """Values that replace those of fitted constants."""
    series: str | float
    """A fitted trajectory, whose `per_series` constants replace the population's."""
    events: Sequence[JsonObject] | JsonObject | Any
    """Dicts or a DataFrame with `time` and `amount`, and optionally `state`, `kind`, `every` and
    `count`."""


class Simulation(Document):
    """A trajectory, truncated where integration stopped unless `status` is `completed`."""

    status: Literal["completed", "diverged", "step_limit"]
    times: list[float] | list[str]
    states: dict[str, list[float]]
    lower: dict[str, list[float | None]]
    """Present only with `interval`, as is `upper`."""
    upper: dict[str, list[float | None]]
    constants: dict[str, float]
    """The simulated values of the `per_series` constants, if the model has any."""
    warnings: list[str]

    def to_columns(self) -> dict[str, Sequence[float | None]]:
        """Return each state, followed by `STATE_lower` and `STATE_upper` if it has an interval."""
        columns: dict[str, Sequence[float | None]] = {}
        for state, values in self.states.items():
            columns[state] = values
            for side in ("lower", "upper"):
                if state in self.get(side, ()):
                    name = f"{state}_{side}"
                    while name in self.states:
                        name += "_"
                    columns[name] = self[side][state]
        return columns

    def frame(self) -> pd.DataFrame:
        """Return `to_columns` as a DataFrame, indexed by time."""
        import pandas as pd

        index = pd.Index(self.times, name="time")
        has_timestamps = bool(self.times) and isinstance(self.times[0], str)
        times = pd.to_datetime(index, format="ISO8601") if has_timestamps else index
        return pd.DataFrame(self.to_columns(), index=times, dtype=float)

    def _repr_html_(self) -> str | None:
        return self.frame()._repr_html_()


class SimulationMethods(ModelBase):
    def simulate(
        self,
        initial: Mapping[str, float] | None = None,
        times: Iterable[Any] = (),
        *,
        history: Any = None,
        **options: Unpack[SimulationOptions],
    ) -> Simulation:
        """Integrate from `initial`, the states at `times[0]`.

        States that `initial` omits, and `per_series` constants, are estimated from a `history`:
        the request's document, or a DataFrame with the columns of the training data. That
        DataFrame's event columns and trajectory constants apply too.
        """
        body = _build_simulation_body(times, options)
        body["initial"] = {} if initial is None else dict(initial)
        if not self.dynamics:
            history = None  # The server refuses the request, and names the model's kind.
        elif hasattr(history, "columns"):
            from kansmith.histories import parse_history

            history, events, constants, messages = parse_history(history, self.task, self.columns)
            issue_warnings(messages)
            body["events"] = [*events, *body.get("events", ())]
            body["initial"] = constants | body["initial"]
        simulation = Simulation(self._post_action("simulate", body | {"history": history}))
        issue_warnings(simulation.warnings)
        return simulation

    def simulate_many(
        self, starts: Any, times: Iterable[Any], **options: Unpack[SimulationOptions]
    ) -> list[Simulation]:
        """Integrate from each row of `starts`, a DataFrame or a list of dicts."""
        body = _build_simulation_body(times, options) | {"starts": _to_records(starts)}
        simulations = [Simulation(item) for item in self._post_action("simulations", body).data]
        issue_warnings(message for simulation in simulations for message in simulation.warnings)
        return simulations

    def rates(self, data: Any, *, derivatives: bool = False) -> pd.DataFrame:
        """Evaluate each state's time derivative at each row of `data`.

        `derivatives` adds the Jacobian: `d(u)/d(v)` is the derivative of the rate of `u` by `v`.
        """
        from kansmith import dataframes

        frame = dataframes.to_dataframe(data, self.task.get("states"))
        body = {"rows": _to_records(frame), "derivatives": derivatives or None}
        response = self._post_action("rates", body)
        issue_warnings(response["warnings"])
        rows = response["rates"]
        for row, jacobian in zip(rows, response.get("derivatives", ()), strict=False):
            row |= flatten_derivatives(jacobian)
        return dataframes.to_dataframe(rows).astype(float).set_axis(frame.index)


def flatten_derivatives(derivatives: JsonObject) -> dict[str, float | None]:
    """Name each of one row's derivatives as the server's CSV does: `d(y)/d(a)`."""
    return {
        f"d({output})/d({variable})": value
        for output, gradient in derivatives.items()
        for variable, value in gradient.items()
    }


def _build_simulation_body(times: Iterable[Any], options: JsonObject) -> dict[str, Any]:
    body = {"times": list(times), **options}
    if (events := body.pop("events", None)) is not None:
        if hasattr(events, "columns"):  # A blank cell leaves the field at its default.
            events = [row.dropna().to_dict() for _, row in events.iterrows()]
        body["events"] = [events] if isinstance(events, Mapping) else list(events)
    return body


def _to_records(rows: Any) -> list[Any]:
    return rows.to_dict("records") if hasattr(rows, "to_dict") else list(rows)
