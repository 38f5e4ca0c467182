"""How often the 90% intervals of ODE models cover the truth, over simulated datasets.

Each dataset has random constants and noise. A forecast starts from a state, or follows doses, that
the fit did not see, and its coverage is the fraction of times and states inside the interval.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.integrate import odeint

import kan_engine
from kan_engine.spec.simulation import SimulationSpec

COVERAGE = 0.9
PREDATOR_PREY = {"x": "a*x - b*x*y", "y": "c*x*y - d*y"}
ORAL_DOSE = {"gut": "-ka*gut", "C": "ka*gut/V - ke*C"}


def draw_constants(rng, **typical):
    return {name: value * np.exp(rng.uniform(-0.2, 0.2)) for name, value in typical.items()}


def fit_model(frame, task, **spec):
    task = {"kind": "ode", "time": "t"} | task
    return kan_engine.fit(frame, {"task": task, "confidence": COVERAGE} | spec).model


def cover_constants(model, truth):
    estimates = model.card.dynamics.constants
    limits = np.array([(estimates[name].lower, estimates[name].upper) for name in truth], float)
    values = np.array(list(truth.values()))
    return np.mean(~(values < limits[:, 0]) & ~(values > limits[:, 1]))


def cover_forecast(model, truth, **request):
    """`truth` is (times, measured states). The first time is not scored."""
    reply = model.simulate(SimulationSpec(interval=COVERAGE, **request))
    if reply.status != "completed":
        return 0.0
    lower, upper = (
        np.array([bounds[name] for name in model.task.states], float).T
        for bounds in (reply.lower, reply.upper)
    )
    return np.mean(((lower <= truth) & (truth <= upper))[1:])


def simulate_predator_prey(constants, start, times):
    a, b, c, d = constants.values()
    return odeint(lambda u, _: [(a - b * u[1]) * u[0], (c * u[0] - d) * u[1]], start, times)


def simulate_oral_doses(constants, doses, times):
    ka, volume, ke = constants.values()
    ages = (times[:, None] - np.array(list(doses))).clip(min=0)
    curves = ka / volume / (ka - ke) * (np.exp(-ke * ages) - np.exp(-ka * ages))
    return curves @ np.array(list(doses.values()))


def run_predator_prey(rng, sample_count, task, **spec):
    """Two noisy orbits, and a forecast on an orbit between them."""
    truth = draw_constants(rng, a=1.5, b=1.0, c=1.0, d=2.0)
    times, center = (
        np.linspace(0, 5, sample_count),
        [truth["d"] / truth["c"], truth["a"] / truth["b"]],
    )
    paths = [simulate_predator_prey(truth, np.multiply(center, k), times) for k in (0.45, 0.8)]
    noise = rng.uniform(0.02, 0.08) * rng.standard_normal((2 * sample_count, 2))
    frame = pd.DataFrame(np.vstack(paths) + noise, columns=["x", "y"])
    frame = frame.assign(t=np.tile(times, 2), run=np.repeat([1, 2], sample_count))
    model = fit_model(frame, {"states": ["x", "y"], "series": "run"} | task, **spec)
    start = np.multiply(center, rng.uniform(0.45, 0.8))
    request = {"initial": {"x": start[0], "y": start[1]}, "times": times.tolist()}
    results = {
        "forecast": cover_forecast(model, simulate_predator_prey(truth, start, times), **request)
    }
    return results | ({"constants": cover_constants(model, truth)} if task else {})


def build_dose_table(rng, constants, times, doses):
    """Return a row for each dose and each measurement, which has 8% noise."""
    values = simulate_oral_doses(constants, doses, times) * rng.normal(1, 0.08, len(times))
    dose_rows = pd.DataFrame({"t": list(doses), "amount": list(doses.values())})
    return pd.concat([dose_rows, pd.DataFrame({"t": times, "C": values})])


def run_oral_doses(rng, subject_count):
    """Two doses and 12 samples a subject, and a forecast of four doses."""
    truth, spread = draw_constants(rng, ka=1.5, V=30, ke=0.15), 0.25 * (subject_count > 1)
    times, doses = np.array([0.25, 0.5, 1, 2, 4, 7, 11, 12.5, 14, 18, 24, 30]), {0: 100, 12: 100}
    *subjects, new_subject = (
        {name: value * np.exp(spread * rng.standard_normal()) for name, value in truth.items()}
        for _ in range(subject_count + 1)
    )
    frame = pd.concat(
        build_dose_table(rng, each, times, doses).assign(subject=index)
        for index, each in enumerate(subjects)
    )
    task = {"states": ["C", "gut"], "series": "subject", "known": ORAL_DOSE, "learned": []}
    task |= {
        "events": [{"column": "amount", "state": "gut"}],
        "initial": {"C": 0},
        "noise": "relative",
    }
    model = fit_model(frame, task | {"per_series": list(truth) if spread else []})
    doses, times = dict.fromkeys([0, 8, 16, 24], 80), np.linspace(0, 36, 19)
    request = {
        "times": times.tolist(),
        "events": [{"time": 0, "amount": 80, "every": 8, "count": 4}],
    }
    expected = simulate_oral_doses(new_subject, doses, times)[:, None]
    results = {
        "constants": cover_constants(model, truth),
        "forecast": cover_forecast(model, expected, **request),
    }
    if spread:
        history = build_dose_table(rng, new_subject, np.array([1.0, 4, 7]), doses).dropna(
            subset="C"
        )
        request["history"] = {"times": list(history.t), "states": {"C": list(history.C)}}
        request["times"] = times[4:].tolist()
        results["forecast after 3 samples"] = cover_forecast(model, expected[4:], **request)
    return results


CASES = {
    "typed": lambda rng: run_predator_prey(rng, 12, {"known": PREDATOR_PREY, "learned": []}),
    "doses": lambda rng: run_oral_doses(rng, 1),
    "subjects": lambda rng: run_oral_doses(rng, 10),
    "network": lambda rng: run_predator_prey(rng, 30, {}),
    "formula": lambda rng: run_predator_prey(rng, 30, {}, formula=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--count", type=int, default=200, help="datasets for each case")
    arguments = parser.parse_args()
    for case in arguments.cases:
        coverages, start_time = defaultdict(list), time.process_time()
        for seed in range(arguments.count):
            for name, value in CASES[case](np.random.default_rng(seed)).items():
                coverages[name].append(value)
        cells = (
            f"{name} {np.mean(values):.1%} ± {np.std(values) / len(values) ** 0.5:.1%}"
            for name, values in coverages.items()
        )
        seconds = time.process_time() - start_time
        print(f"{case}, {arguments.count} datasets, {seconds:.0f} s:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
