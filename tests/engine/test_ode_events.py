"""Boluses and resets, in training data and in simulations."""

import numpy as np
import pandas as pd
import pytest
import torch

import kan_engine
from kan_engine.data.profile import profile_frame
from kan_engine.data.trajectory_reader import read_trajectories
from kan_engine.dynamics.events import chain_segments
from kan_engine.dynamics.trainer import ShootingStage
from kan_engine.optim.progress import Progress
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.run import RunSpec
from kan_engine.spec.simulation import SimulationSpec, SimulationsSpec
from kan_engine.tasks.base import Job
from kan_engine.tasks.ode.problem import OdeProblem
from tests.support.doses import (
    CONSTANTS,
    DOSES,
    ORAL_TASK,
    compute_concentrations,
    fit_oral_doses,
    list_dose_events,
    make_dose_table,
)
from tests.support.dynamics import ADDITIVE, LINEAR, fit, simulate
from tests.support.tables import raises_input_error

GRID = np.arange(0, 18.1, 0.5)
BOLUSES = {0: 4.0, 6: 3.0, 12: 5.0}
BOLUS_TASK = {"events": [{"column": "amount", "state": "C"}]}
DECAY_TASK = BOLUS_TASK | {"known": {"C": "-k*C"}, "learned": []}


def compute_bolus_path(times, boluses=BOLUSES, *, is_after=True):
    ages = np.asarray(times, float)[:, None] - np.array(list(boluses))
    is_given = ages >= 0 if is_after else ages > 0
    return (is_given * np.exp(-0.3 * ages)) @ np.array(list(boluses.values()))


def make_bolus_table(*, is_after=True):
    values = compute_bolus_path(GRID, is_after=is_after)
    return pd.DataFrame({"t": GRID, "C": values, "amount": [BOLUSES.get(t, 0) for t in GRID]})


@pytest.fixture(scope="module")
def oral_model():
    return kan_engine.load_model(fit_oral_doses(make_dose_table()).to_bytes())


def test_repeated_oral_doses_give_constants_and_new_regimen(oral_model):
    assert oral_model.constant_values == pytest.approx(CONSTANTS, rel=1e-5)
    times = np.linspace(0, 48, 25)
    path = simulate(
        oral_model, {}, times, events=[{"time": 0, "amount": 80, "every": 8, "count": 3}]
    )
    expected = compute_concentrations(times, dict.fromkeys([0, 8, 16], 80))
    assert path[:, 0] == pytest.approx(expected, abs=1e-4)


def test_state_without_column_is_hidden_and_starts_empty():
    task = {key: value for key, value in ORAL_TASK.items() if key != "hidden_states"}
    model = fit(make_dose_table(), ["gut", "C"], task)
    assert (model.task.states, model.task.hidden_names) == (("C",), ("gut",))
    assert model.task.initial == {"gut": 0, "C": 0}


def test_state_measured_only_at_start_is_fitted():
    frame = make_dose_table().query("t < 12")
    frame = frame.assign(gut=frame.amount)
    model = fit(
        frame, ["C", "gut"], {key: ORAL_TASK[key] for key in ("known", "learned", "initial")}
    )
    assert model.constant_values == pytest.approx(CONSTANTS, rel=1e-4)


def test_subject_with_doses_and_no_samples_is_left_out():
    frame = make_dose_table()
    frame = pd.concat([frame.dropna(subset="amount").assign(id=1), frame.assign(id=2)])
    parsed = read_trajectories(frame, OdeTask(time="t", states=["C"], series="id", **ORAL_TASK))
    assert (parsed.labels, len(parsed.notices)) == (["2"], 1)


def test_zero_placeholders_in_dose_rows_are_not_measurements():
    model = fit_oral_doses(make_dose_table().fillna(0), training={"loss": "squared"})
    assert model.constant_values == pytest.approx(CONSTANTS, rel=1e-5)


@pytest.mark.parametrize("is_after", [False, True])
def test_measurement_in_dose_row_is_ordered_by_its_neighbors(is_after):
    model = fit(make_bolus_table(is_after=is_after), ["C"], DECAY_TASK)
    assert model.constant_values["k"] == pytest.approx(0.3, rel=1e-5)
    assert model.card.metrics.train.rmse < 1e-5


def test_adjacent_rows_set_order_of_dose_and_measurements():
    rows = [(0, 1, None), (1, 2, None), (1, None, 5), (1, 7, None), (2, 3, None)]
    frame = pd.DataFrame(rows, columns=["t", "C", "amount"])
    data = read_trajectories(frame, OdeTask(time="t", states=["C"], **BOLUS_TASK)).data
    assert data.times == pytest.approx([0, 1, 1, 2])
    assert (data.values[:, 0].tolist(), data.boluses[:, 0].tolist()) == ([1, 2, 7, 3], [0, 5, 0, 0])


def test_bolus_factor_is_fitted_stored_and_replaceable():
    frame = make_bolus_table().assign(amount=lambda frame: 25 * frame.amount)
    events = [{"column": "amount", "state": "C", "factor": "1/V"}]
    model = fit(frame, ["C"], DECAY_TASK | {"events": events}, split={"validation": 0.2})
    model = kan_engine.load_model(model.to_bytes())
    assert model.constant_values == pytest.approx({"k": 0.3, "V": 25}, rel=1e-5)
    assert model.card.metrics.held_out.rmse < 1e-4
    request = {"events": [{"time": 1, "amount": 50}], "constants": {"V": 10}}
    assert simulate(model, [0], [0, 1, 2], **request)[:, 0] == pytest.approx(
        [0, 5, 5 * np.exp(-0.3)], rel=1e-4
    )


def test_reset_column_sets_state():
    values = np.where(GRID <= 9, 4 * np.exp(-0.3 * GRID), 2 * np.exp(-0.3 * (GRID - 9)))
    frame = pd.DataFrame({"t": GRID, "C": values, "level": np.where(GRID == 9, 2, np.nan)})
    events = [{"column": "level", "state": "C", "kind": "reset"}]
    model = fit(frame, ["C"], DECAY_TASK | {"events": events})
    assert model.constant_values["k"] == pytest.approx(0.3, rel=1e-5)
    washout = [{"time": 1, "amount": 0, "kind": "reset"}]
    assert simulate(model, [3], [0, 1, 2], events=washout)[:, 0] == pytest.approx([3, 0, 0])


@pytest.mark.parametrize("is_formula", [False, True])
def test_network_and_searched_formula_cross_boluses(is_formula):
    formula = is_formula and {"functions": []}
    model = fit(
        make_bolus_table(is_after=False), ["C"], BOLUS_TASK, network=ADDITIVE, formula=formula
    )
    assert (model.card.formula is not None) == is_formula
    boluses = {1.25: 2.0, 5: 3.5}
    path = simulate(model, [0], GRID, events=list_dose_events(boluses))
    assert path[:, 0] == pytest.approx(compute_bolus_path(GRID, boluses), abs=5e-3)


def test_network_learns_hidden_compartment_from_doses():
    frame = make_dose_table(0.01, times=np.arange(0.25, 24, 0.5))
    task = {key: ORAL_TASK[key] for key in ("hidden_states", "events")}
    model = fit(frame, ["C"], task, network=LINEAR)
    path = simulate(model, [0], GRID, events=list_dose_events({0: 60, 5: 90}))
    assert path[:, 0] == pytest.approx(compute_concentrations(GRID, {0: 60, 5: 90}), abs=0.15)


def test_shooting_derivatives_cross_boluses_and_resets():
    frame = make_bolus_table().assign(level=np.where(GRID == 9, 2, np.nan))
    task = {"events": [*BOLUS_TASK["events"], {"column": "level", "state": "C", "kind": "reset"}]}
    model = fit(frame, ["C"], task, network=LINEAR, training={"max_steps": 2})
    spec, profile = RunSpec(task=model.task), profile_frame(frame)
    problem = OdeProblem(Job(frame, profile, spec, Progress(), torch.device("cpu"), model))
    state = problem.restore_fit(model)
    objective = problem.trainer.build_objective(state, ShootingStage(50, 3.0, 0))
    unknowns = objective.initial_unknowns + 0.01
    steps = 1e-6 * torch.eye(len(unknowns), dtype=unknowns.dtype)
    expected = [
        (objective.compute_loss(unknowns + step) - objective.compute_loss(unknowns - step)) / 2e-6
        for step in steps
    ]
    assert objective.compute_gradient(unknowns)[1].tolist() == pytest.approx(expected, abs=1e-6)
    gradient = 2 * objective.linearize(unknowns).half_gradient
    assert gradient.tolist() == pytest.approx(expected, abs=1e-6)
    ends, derivatives = chain_segments(objective.rollout, state.data, state.path[:1])
    with torch.no_grad():
        objective.rollout.field.weights[0] += 1e-7
    moved = chain_segments(objective.rollout, state.data, state.path[:1])[0]
    assert derivatives[..., 0] == pytest.approx((moved - ends) / 1e-7, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_random_events_match_closed_form(oral_model, seed):
    rng = np.random.default_rng(seed)
    times = 0.1 * np.sort(rng.choice(300, 20, replace=False))
    doses = dict(
        zip(
            [*rng.choice(times, 3), *rng.uniform(times[0], 40, 3)],
            rng.uniform(0, 99, 6),
            strict=True,
        )
    )
    path = simulate(oral_model, {}, times, events=list_dose_events(doses))
    assert path[:, 0] == pytest.approx(compute_concentrations(times, doses), abs=1e-4)


def test_history_uses_earlier_doses(oral_model):
    history = {"times": [4, 11], "states": {"C": compute_concentrations([4, 11]).tolist()}}
    path = simulate(oral_model, {}, [12, 13, 20], history=history, events=list_dose_events(DOSES))
    assert path[:, 0] == pytest.approx(compute_concentrations([12, 13, 20]), abs=1e-4)


def test_many_starts_share_events(oral_model):
    request = SimulationsSpec(
        starts=[{}, {"gut": 5}], times=[0], events=[{"time": 0, "amount": 2}], interval=0.5
    )
    assert [each.states["gut"] for each in oral_model.simulate_many(request).data] == [[2], [7]]


def test_event_limit_counts_every_start(oral_model):
    events = [{"time": 0, "amount": 1, "every": 0.001}]
    with raises_input_error("simulation_too_large"):
        oral_model.simulate_many(SimulationsSpec(starts=[{}] * 200, times=[0, 1], events=events))


def test_replay_request_reproduces_path(oral_model):
    [replay] = oral_model.replay_trajectories(make_dose_table())
    assert oral_model.simulate(replay.request).states["C"] == pytest.approx(
        replay.simulated[:, 0], abs=1e-5
    )


@pytest.mark.parametrize(
    ("event", "code"),
    [
        ({"time": -1}, "invalid_simulation"),
        ({"state": "liver"}, "unknown_column"),
        ({"count": 3}, "invalid_simulation"),
        ({"every": 1e-300}, "simulation_too_large"),
    ],
)
def test_invalid_event_is_rejected(oral_model, event, code):
    with raises_input_error(code):
        oral_model.simulate(SimulationSpec(times=[0, 1], events=[{"time": 0, "amount": 1} | event]))


@pytest.mark.parametrize(
    ("task", "spec", "code"),
    [
        ({"events": [{"column": "amount", "state": "liver"}]}, {}, "invalid_task"),
        ({"events": [{"column": "dose", "state": "gut"}]}, {}, "unknown_column"),
        ({"events": [{"column": "C", "state": "gut"}]}, {}, "invalid_task"),
        ({"events": [{"column": "amount", "state": "gut", "factor": "t"}]}, {}, "invalid_task"),
        (
            {"events": [{"column": "amount", "state": "gut", "factor": "F"}], "learned": ["C"]},
            {},
            "invalid_task",
        ),
        (
            {"events": [{"column": "amount", "state": "gut", "factor": "F"}]},
            {"formula": {"expressions": {"C": "a*gut - b*C"}}},
            "invalid_task",
        ),
        ({"learned": ["C"]}, {"training": {"learning_rate": 0.01}}, "invalid_task"),
    ],
)
def test_invalid_event_task_is_rejected(task, spec, code):
    with raises_input_error(code):
        fit_oral_doses(make_dose_table(), task, **spec)
