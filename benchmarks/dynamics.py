"""KAN-ODEs on measured trajectories, against a linear state-space model, and on synthetic fields.

    python -m benchmarks.dynamics fields
    python -m benchmarks.dynamics measured --data DIRECTORY --plot forecasts.png

docs/dynamics.md lists the files in DIRECTORY.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import kan_engine
from benchmarks.problems import integrate_ode
from benchmarks.suites import run_suites
from kan_engine.spec.simulation import RatesSpec, SimulationSpec

LINEAR_NETWORK = {"layers": [{"kind": "dense"}]}
"""One dense layer with no activation: du/dt = A u + B controls + c."""
MARKED_TEST_ROWS = {"column": "split", "value": "test"}


class MeasuredCase(NamedTuple):
    task: dict
    test: dict | float
    known_terms: dict | None = None
    """Task fields that add known terms, for a second KAN-ODE."""


SIR_TERMS = {
    "known": {"hidden_1": "-b*hidden_1*in_bed", "in_bed": "b*hidden_1*in_bed - g*in_bed"},
    "guesses": {"hidden_1": 760, "b": 0.002},
    "learned": ["convalescent"],
}

MEASURED_CASES = {
    "cascaded_tanks": MeasuredCase(
        {"time": "t", "states": ["y"], "controls": ["u"], "hidden_states": 1}, MARKED_TEST_ROWS
    ),
    "silverbox": MeasuredCase(
        {"time": "t", "states": ["y"], "controls": ["u"], "hidden_states": 1}, MARKED_TEST_ROWS
    ),
    "pendulum_real": MeasuredCase({"time": "t", "states": ["theta", "omega"]}, 0.3),
    "lynx_hare": MeasuredCase({"time": "year", "states": ["lynx", "hare"]}, 0.25),
    "theophylline": MeasuredCase(
        {"time": "time_h", "states": ["conc_mg_l"], "series": "subject", "hidden_states": 1}
        | {"constants": ["dose_mg_kg"]},
        0.25,
    ),
    "flu_1978": MeasuredCase(
        {"time": "day", "states": ["in_bed", "convalescent"], "hidden_states": 1}, 0.25, SIR_TERMS
    ),
}


def fit_ode(frame, task, **spec):
    """Return the model and its training time in CPU seconds."""
    start_time = time.process_time()
    model = kan_engine.fit(frame, {"task": {"kind": "ode"} | task} | spec).model
    return model, time.process_time() - start_time


def simulate_model(model, initial_state, times):
    initial = dict(zip(model.task.states, initial_state.tolist(), strict=True))
    states = model.simulate(SimulationSpec(initial=initial, times=times.tolist())).states
    return np.array([states[name] for name in model.task.states]).T


def build_frame_and_task(times, trajectory):
    names = [f"u{point}" for point in range(trajectory.shape[1])]
    return pd.DataFrame(trajectory, columns=names).assign(t=times), {"time": "t", "states": names}


def run_measured_cases(arguments):
    """Print the test RMSE of an open-loop simulation, with default settings."""
    names = [name for name in MEASURED_CASES if not arguments.only or name in arguments.only]
    figure = Figure(figsize=(12, 2.6 * len(names)), layout="constrained")
    for name, axes in zip(names, figure.subplots(len(names), squeeze=False)[:, 0], strict=True):
        frame = pd.read_csv(arguments.data / f"dynamics/{name}.csv")
        task, test, known_terms = MEASURED_CASES[name]
        variants = [("KAN-ODE", task, None, "-"), ("linear", task, LINEAR_NETWORK, ":")]
        if known_terms:
            variants.append(("known terms", task | known_terms, None, "--"))
        for label, task, network, style in variants:
            spec = {"network": network, "split": {"test": test}, "seed": arguments.seed}
            model, seconds = fit_ode(frame, task, **spec)
            rmse = model.card.metrics.held_out.rmse or np.nan
            cost = f"{model.card.parameters:4} parameters {seconds:5.1f} s"
            print(f"{name:15} {label:12} RMSE {rmse:<9.3g} {cost}")
            plot_replays(axes, model.replay_trajectories(frame), style)
        styles = ", ".join(f"{label} ({style})" for label, *_, style in variants)
        axes.set_title(f"{name}: {styles}; held-out samples are crosses")
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=80)


def plot_replays(axes, replays, style):
    ending_held_out = [replay for replay in replays if replay.held_out[-1]]
    fully_held_out = [replay for replay in ending_held_out if replay.held_out.all()]
    for index, replay in enumerate(fully_held_out[-3:] or ending_held_out[-1:]):
        times, observed, simulated, held_out = (column[:1024] for column in replay[1:])
        for state in range(observed.shape[1]):
            color = f"C{index + state}"
            axes.plot(times, simulated[:, state], style, color=color, linewidth=1)
            for rows, marker in ((~held_out, "."), (held_out, "x")):
                axes.plot(times[rows], observed[rows, state], marker, color=color, markersize=3)


def report_source_error(name, compute_source, diffusion, x, initial_state, times):
    """Learn a pointwise source term with known diffusion, on a periodic grid."""
    spacing = x[1] - x[0]

    def compute_rates(_, u):
        return diffusion * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / spacing**2 + compute_source(u)

    trajectory = integrate_ode(compute_rates, initial_state, times)
    frame, task = build_frame_and_task(times, trajectory)
    field = {"spacing": spacing, "diffusion": diffusion}
    model, seconds = fit_ode(frame, task | {"field": field})
    levels = np.linspace(trajectory.min(), trajectory.max(), 101)
    rows = [dict.fromkeys(task["states"], level) for level in levels]  # No diffusion.
    learned = np.array([row["u0"] for row in model.rates(RatesSpec(rows=rows)).rates])
    error = np.abs(learned - compute_source(levels)).max() / np.abs(compute_source(levels)).max()
    print(f"{name:12} largest error of the source {error:.4%} of its peak, {seconds:.1f} s")


def report_surrogate_error(name, times, trajectory, training_indices, network):
    """Learn the dynamics of the whole field from the snapshots at `training_indices`."""
    frame, task = build_frame_and_task(times[training_indices], trajectory[training_indices])
    model, seconds = fit_ode(frame, task, network=network, split={"validation": 0})
    mse_by_time = ((simulate_model(model, trajectory[0], times) - trajectory) ** 2).mean(axis=1)
    train_mse = mse_by_time[training_indices][1:].mean()
    test_mse = np.delete(mse_by_time, training_indices).mean()
    print(
        f"{name:12} MSE {train_mse:.2g} on the snapshots and {test_mse:.2g} at other times, "
        f"{model.card.parameters:,} parameters, {model.card.metrics.optimizer}, {seconds:.1f} s"
    )


def run_fisher_kpp():
    x = np.arange(25) / 25
    initial_state = (np.tanh((x - 0.35) / 0.03) - np.tanh((x - 0.65) / 0.03)) / 2
    report_source_error(
        "Fisher-KPP", lambda u: u * (1 - u), 0.01, x, initial_state, np.linspace(0, 5, 11)
    )


def run_allen_cahn():
    x = np.arange(40) / 20 - 1
    initial_state = x**2 * np.cos(np.pi * x)
    report_source_error(
        "Allen-Cahn", lambda u: 5 * (u - u**3), 1e-4, x, initial_state, np.linspace(0, 1, 11)
    )


def run_burgers():
    """u_t + u u_x = 0.01 / pi u_xx from -sin(pi x), solved on a fine grid and read at 41 points."""
    x, times = np.arange(640) / 320 - 1, np.linspace(0, 1, 11)

    def compute_rates(_, u):
        left, right = np.roll(u, 1), np.roll(u, -1)
        return 0.01 / np.pi * (left - 2 * u + right) * 320**2 - (right**2 - left**2) * 80

    solution = integrate_ode(compute_rates, -np.sin(np.pi * x), times)
    trajectory = solution[:, np.arange(0, 641, 16) % 640]
    network = {"layers": [{"kind": "add", "width": 10}, {"kind": "add"}]}
    report_surrogate_error("Burgers", times, trajectory.round(12), [0, 1, 3, 5, 7, 9], network)


SCHROEDINGER_NETWORK = {"layers": [{"kind": "add", "width": 3}, {"kind": "lean"}]}
SCHROEDINGER_SNAPSHOTS = [0, *range(1, 16, 2)]


def solve_schroedinger():
    """i u_t + u_xx / 2 + |u|^2 u = 0 from 2 sech(x): real and imaginary parts at 201 points."""
    x, times = np.arange(200) / 20 - 5, np.linspace(0, 1.5, 16)
    wavenumbers = 2 * np.pi * np.fft.fftfreq(200, 1 / 20)

    def compute_rates(_, u):
        return 1j * (np.fft.ifft(-(wavenumbers**2) * np.fft.fft(u)) / 2 + np.abs(u) ** 2 * u)

    solution = integrate_ode(compute_rates, (2 / np.cosh(x)).astype(complex), times)
    trajectory = solution[:, np.arange(201) % 200]
    return times, np.hstack([trajectory.real, trajectory.imag])


def run_schroedinger():
    report_surrogate_error(
        "Schrödinger", *solve_schroedinger(), SCHROEDINGER_SNAPSHOTS, SCHROEDINGER_NETWORK
    )


FIELD_CASES = {
    "fisher_kpp": run_fisher_kpp,
    "allen_cahn": run_allen_cahn,
    "burgers": run_burgers,
    "schroedinger": run_schroedinger,
}


def run_field_cases(arguments):
    for name, run_case in FIELD_CASES.items():
        if not arguments.only or name in arguments.only:
            run_case()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--plot", type=Path, help="draw the measured forecasts to this file")
    run_suites(parser, {"fields": run_field_cases}, {"measured": run_measured_cases})


if __name__ == "__main__":
    main()
