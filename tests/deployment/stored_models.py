"""The models in a stored home: one for each feature of the model format, with requests to it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

from tests.support.jobs import ODE_TASK, SHORT, TASK, create_table, create_trajectory


@dataclass(frozen=True)
class ModelCase:
    """A run on `frame`. Each model that it produces is sent the `(route, body)` in `requests`."""

    frame: pd.DataFrame
    task: dict
    requests: list
    spec: dict = field(default_factory=dict)
    parent: str | None = None


def build_table_cases():
    rng = np.random.default_rng(1)
    exact = create_table().assign(colour=lambda rows: np.where(rows.a > rows.b, "red", "blue"))
    exact["band"] = pd.cut(exact.y, 3, labels=["low", "middle", "high"])
    noisy = exact.assign(y=exact.y + rng.normal(0, 0.3, len(exact)))
    rows = [
        {"a": 0.3, "b": -0.4, "y": 0.7, "colour": "red"},
        {"a": -0.9, "b": 0.8, "y": -0.3, "colour": "blue"},
        {"a": 1.7, "b": 0.1, "y": 0.0, "colour": "green"},
    ]
    classify = [("predict", {"rows": rows})]
    regress = [*classify, ("predict", {"rows": rows, "interval": 0.8})]
    task = TASK | {"inputs": ["a", "b"]}
    classifier = {"kind": "classification", "inputs": ["a", "b"]}
    layers = [{"kind": kind, "width": 2} for kind in ("add", "mult", "lean")] + [{"kind": "dense"}]
    splines = SHORT | {"network": {"basis": "bspline", "layers": layers}}
    float32 = SHORT | {"training": {"optimizer": "adam", "max_steps": 50, "dtype": "float32"}}
    edits = [
        {"kind": "fix_edge", "layer": 1, "source": 0, "target": 0, "function": "sin"},
        {"kind": "remove_edge", "layer": 1, "source": 1, "target": 1},
    ]
    return {
        "rbf": ModelCase(exact, task, regress, SHORT),
        "bspline_all_layers": ModelCase(exact, task, regress, splines),
        "float32": ModelCase(exact, task, regress, float32),
        "two_targets": ModelCase(
            exact, TASK | {"targets": ["y", "b"], "inputs": ["a", "colour"]}, regress, SHORT
        ),
        "noisy": ModelCase(noisy, TASK | {"exclude": ["band"]}, regress),
        "binary_classifier": ModelCase(exact, classifier | {"target": "colour"}, classify),
        "multiclass_classifier": ModelCase(exact, classifier | {"target": "band"}, classify, SHORT),
        "edited": ModelCase(exact, task, regress, {"edits": edits}, parent="rbf"),
        "formula": ModelCase(exact, task, regress, {"formula": True}),
    }


def build_encoding_cases():
    """Tables whose columns need logarithms, missing-value flags or calendar features."""
    rng, row_count = np.random.default_rng(2), 120
    a, b = 10 ** rng.uniform(-2, 2, (2, row_count))
    power_law = pd.DataFrame({"a": a, "b": b, "y": 3 * a**1.5 / np.sqrt(b)})
    # Both columns cross zero, and their long tails point in opposite directions.
    a, b = rng.lognormal(0, 1.2, (2, row_count))
    noisy_target = np.log(a) + np.log(b) ** 2 / 4 + rng.normal(0, 0.2, row_count)
    skewed = pd.DataFrame({"a": a - 1, "b": 2 - b, "y": noisy_target})
    skewed_rows = [{"a": -0.5, "b": 1}, {"a": 6, "b": -4}, {"a": -3, "b": 5}]
    positive_rows = [{"a": 0.02, "b": 50}, {"a": 30, "b": 0.5}, {"a": 0, "b": 1e3}]

    missing = create_table(row_count)
    missing.loc[::5, ["a", "y"]] += [np.nan, 2]
    missing["site"] = rng.choice(["north", "south", "Δ east", None], row_count)
    missing_rows = [
        {"a": 0.2, "b": 0.5, "site": "Δ east"},
        {"a": None, "b": 0.5, "site": None},
        {"a": 0.2, "b": None, "site": "west"},
    ]

    hours = 4 * np.arange(row_count)
    timestamps = pd.Timestamp("2024-02-20") + pd.to_timedelta(hours, "h")
    dated = pd.DataFrame({"when": timestamps, "y": np.sin(hours * np.pi / 12) + hours / 400})
    dated_rows = [{"when": "2024-02-29T06:00:00"}, {"when": "2024-03-05T18:30:00+02:00"}]

    def build_requests(rows):
        return [("predict", {"rows": rows}), ("predict", {"rows": rows, "interval": 0.9})]

    small = {"training": {"max_members": 2}}
    return {
        "log_scaled": ModelCase(power_law, TASK, build_requests(positive_rows), small),
        "shifted_log_ensemble": ModelCase(skewed, TASK, build_requests(skewed_rows), small),
        "missing_values": ModelCase(missing, TASK, build_requests(missing_rows), SHORT),
        "datetimes": ModelCase(dated, TASK, build_requests(dated_rows), SHORT),
    }


def integrate(compute_rates, initial_state, end_time=6.0, sample_count=40):
    """A trajectory with the column `t` and one column for each key of `initial_state`."""
    times = np.linspace(0, end_time, sample_count)
    initial = list(initial_state.values())
    solution = solve_ivp(compute_rates, (0, end_time), initial, t_eval=times, rtol=1e-9, atol=1e-9)
    return pd.DataFrame({"t": times, **dict(zip(initial_state, solution.y, strict=True))})


def build_ode_requests(initial, rate_inputs=None, times=(0, 1, 2), **options):
    options = {"times": times, **options}
    return [
        ("simulate", {"initial": initial, **options}),
        ("simulations", {"starts": [initial, {k: v / 2 for k, v in initial.items()}], **options}),
        ("rates", {"rows": [initial | (rate_inputs or {})]}),
    ]


def build_ode_cases():
    spec = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 60}}
    pendulum = integrate(lambda _, s: [s[1], -2 * np.sin(s[0]) - 0.3 * s[1]], {"u": 1, "v": 0})
    two_states = ODE_TASK | {"states": ["u", "v"]}
    known = {"known": {"u": "v", "v": "-k*sin(u)"}, "guesses": {"k": 1.5}, "learned": ["v"]}
    pendulum_requests = build_ode_requests({"u": 0.8, "v": 0.1})

    def integrate_forced(dose):
        frame = integrate(lambda t, s: dose * np.sin(t) - s, {"u": 1.0})
        return frame.assign(c=np.sin(frame.t), dose=dose)

    forced = pd.concat(map(integrate_forced, (1.0, 1.5, 2.0)))
    inputs = {"series": "dose", "controls": ["c"], "constants": ["dose"], "time_dependent": True}
    forced_requests = build_ode_requests(
        {"u": 0.5, "dose": 1.2}, {"c": 0.3, "t": 1.0}, controls={"c": [0, 0.8, 0.9]}
    )

    history = {"times": [0, 0.3, 0.6, 0.9], "states": {"u": [1.0, 0.93, None, 0.43]}}
    hidden_requests = [
        *build_ode_requests({"u": 0.8}, {"hidden_1": 0.1}),
        ("simulate", {"history": history, "times": [0.9, 1.5, 2]}),
    ]

    points = {f"u{index}": 0.3 + 0.2 * np.sin(index) for index in range(5)}
    reaction_diffusion = integrate(
        lambda _, u: 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + u * (1 - u), points, 3.0, 20
    )
    field_task = ODE_TASK | {"states": list(points), "field": {"spacing": 0.5}}

    dated = create_trajectory().assign(t=pd.date_range("2024-01-01", periods=40, freq="h"))
    dated_requests = build_ode_requests({"u": 2.0}, times=["2024-01-01T00:00", "2024-01-01T09:30"])
    return {
        "ode": ModelCase(
            create_trajectory(), ODE_TASK, build_ode_requests({"u": 2.0}), {"formula": True}
        ),
        "ode_two_states": ModelCase(pendulum, two_states, pendulum_requests, spec),
        "ode_known_terms": ModelCase(pendulum, two_states | known, pendulum_requests, spec),
        "ode_controls": ModelCase(forced, ODE_TASK | inputs, forced_requests, spec),
        "ode_held_controls": ModelCase(
            forced, ODE_TASK | inputs | {"interpolation": "hold"}, forced_requests, spec
        ),
        "ode_hidden_state": ModelCase(
            pendulum, ODE_TASK | {"hidden_states": 1}, hidden_requests, spec
        ),
        "ode_field": ModelCase(reaction_diffusion, field_task, build_ode_requests(points), spec),
        "ode_datetimes": ModelCase(dated, ODE_TASK, dated_requests, spec),
        "ode_edited": ModelCase(
            pendulum,
            two_states,
            pendulum_requests,
            {
                "edits": [
                    {"kind": "fix_edge", "layer": 1, "source": 1, "target": 0, "function": "linear"}
                ]
            },
            parent="ode_two_states",
        ),
    }


def build_model_cases():
    """Cases by name. A parent precedes its children."""
    return build_table_cases() | build_encoding_cases() | build_ode_cases()
