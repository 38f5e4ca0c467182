"""Operator learning: a DeepOKAN beside an MLP DeepONet of equal size and kernel ridge regression.

Each learner gets 500 pairs of functions on 64 points. The error is the mean relative L2 error on
200 new input functions, and the time is CPU seconds. `layers` compares the branch's layer kinds.
"""

import argparse
import statistics
import time

import numpy as np
import pandas as pd
from scipy.integrate import cumulative_trapezoid
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

import kan_engine
from kan_engine.comparisons.lineup import format_network_label, plan_runs
from kan_engine.data.profile import profile_frame
from kan_engine.spec.comparison import ComparisonSpec
from kan_engine.spec.network import NetworkSpec

TRAINING_SAMPLES = 500
TEST_SAMPLES = 200
TASK = {
    "kind": "operator",
    "sample": "sample",
    "coordinates": ["x"],
    "functions": ["a"],
    "targets": ["u"],
}


def sample_gaussian_process(rng, x, sample_count, length_scale):
    covariance = np.exp(-0.5 * ((x[:, None] - x) / length_scale) ** 2)
    return rng.multivariate_normal(np.zeros(len(x)), covariance, sample_count, method="eigh")


def make_antiderivative(rng, sample_count):
    x = np.linspace(0, 1, 64)
    source = sample_gaussian_process(rng, x, sample_count, 0.2)
    return x, source, cumulative_trapezoid(source, x, initial=0)


def make_burgers(rng, sample_count, viscosity=0.02):
    """Periodic initial states, and the states at t = 0.5 by the Cole-Hopf transform."""
    x, modes = np.arange(256) / 256, np.arange(129)
    wavenumber = 2 * np.pi * modes
    amplitudes = 256 * 18 / (wavenumber**2 + 25) * ((modes > 0) & (modes < 24))
    spectrum = (rng.normal(size=(sample_count, 129, 2)) @ [1, 1j]) * amplitudes
    potential = np.fft.irfft(spectrum / (1j * np.maximum(wavenumber, 1)))
    heat = np.fft.rfft(np.exp(-potential / (2 * viscosity))) * np.exp(
        -viscosity * wavenumber**2 / 2
    )
    final = -2 * viscosity * np.fft.irfft(1j * wavenumber * heat) / np.fft.irfft(heat)
    return x[::4], np.fft.irfft(spectrum)[:, ::4], final[:, ::4]


def make_darcy(rng, sample_count):
    """-(k u')' = 1 with u = 0 at both ends, for a log-normal permeability k."""
    x = np.linspace(0, 1, 64)
    permeability = np.exp(0.7 * sample_gaussian_process(rng, x, sample_count, 0.15))
    resistance, moment = (cumulative_trapezoid(f / permeability, x, initial=0) for f in (1, x))
    return x, permeability, resistance * moment[:, -1:] / resistance[:, -1:] - moment


PROBLEMS = {"antiderivative": make_antiderivative, "burgers": make_burgers, "darcy": make_darcy}


def build_frames(problem, seed):
    """Return the training rows and the test rows."""
    x, inputs, outputs = PROBLEMS[problem](
        np.random.default_rng(seed), TRAINING_SAMPLES + TEST_SAMPLES
    )
    samples = np.arange(len(inputs)).repeat(len(x))
    frame = pd.DataFrame(
        {"sample": samples, "x": np.tile(x, len(inputs)), "a": inputs.ravel(), "u": outputs.ravel()}
    )
    return frame[samples < TRAINING_SAMPLES], frame[samples >= TRAINING_SAMPLES]


def to_matrix(frame, values):
    return np.reshape(values, (frame["sample"].nunique(), -1))


def measure_error(test, predicted):
    expected = to_matrix(test, test["u"].to_numpy())
    errors = np.linalg.norm(to_matrix(test, predicted) - expected, axis=1)
    return float(np.mean(errors / np.linalg.norm(expected, axis=1)))


def score_run(training, test, spec):
    """Return the model, its error and its CPU seconds."""
    start = time.process_time()
    model = kan_engine.fit(training, spec).model
    seconds = time.process_time() - start
    return model, measure_error(test, model.predict(test).columns["u"]), seconds


def build_perceptron(input_count, output_count, parameter_count, activation):
    """Return the MLP with two equal hidden layers whose size is nearest to `parameter_count`."""
    networks = [
        NetworkSpec(
            layers=[
                *2 * [{"kind": "dense", "width": width, "activation": activation}],
                {"kind": "dense"},
            ]
        )
        for width in range(1, 300)
    ]
    return min(
        networks,
        key=lambda each: abs(
            each.count_parameters(input_count, output_count).parameters - parameter_count
        ),
    )


def build_deeponet_spec(model):
    """Replace both of the model's KANs by MLPs. The linear map and the training stay the same."""
    summary, correction = model.card.operator, model.operator.correction
    shape = summary.input_components, summary.output_components
    trunk = build_perceptron(1, shape[1], summary.trunk_parameters, "tanh")
    task = TASK | {"input_components": shape[0], "output_components": shape[1], "trunk": trunk}
    return {
        "task": task,
        "network": build_perceptron(*shape, len(correction.weights) if correction else 0, "silu"),
    }


def score_kernel_ridge(training, test):
    start = time.process_time()
    inputs, outputs = (to_matrix(training, training[name].to_numpy()) for name in "au")
    grid = {"alpha": np.logspace(-10, -1, 10), "gamma": np.logspace(-4, 0, 9) / inputs.var(0).sum()}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=3).fit(inputs, outputs)
    seconds = time.process_time() - start
    return measure_error(test, search.predict(to_matrix(test, test["a"].to_numpy()))), seconds


def compare_learners(problem, seed):
    training, test = build_frames(problem, seed)
    model, error, seconds = score_run(training, test, {"task": TASK})
    print(
        f"{problem}: DeepOKAN {error:.2g} in {seconds:.1f} s, {model.card.parameters:,} parameters",
        flush=True,
    )
    peer, peer_error, seconds = score_run(training, test, build_deeponet_spec(model))
    peers = {
        f"MLP DeepONet ({peer.card.parameters:,})": (peer_error, seconds),
        "kernel ridge": score_kernel_ridge(training, test),
    }
    for name, (peer_error, seconds) in peers.items():
        print(
            f"  {name} {peer_error:.2g} in {seconds:.1f} s: {peer_error / error:,.1f}x", flush=True
        )


def compare_layers(problem, seed):
    """Train the runs of `POST /v1/comparisons`: the default lineup, at equal branch sizes."""
    training, test = build_frames(problem, seed)
    comparison = ComparisonSpec(
        task=TASK, lineup={"parameters": [4_600]}, training={"max_steps": 2_000}
    )
    profile = profile_frame(training)
    for runs in plan_runs(comparison, profile):
        models, errors, seconds = zip(
            *(score_run(training, test, run) for run in runs), strict=True
        )
        label = format_network_label(runs[0].network, *comparison.task.get_network_shape(profile))
        print(
            f"{problem}: {label}, {len(models[0].function.weights):,} in the branch: "
            f"{statistics.median(errors):.3g} ({min(errors):.3g}, {max(errors):.3g}) "
            f"in {statistics.median(seconds):.1f} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=["learners", "layers"], default="learners")
    parser.add_argument("--problem", choices=PROBLEMS, action="append")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.study == "layers":
        for problem in options.problem or ["burgers"]:
            compare_layers(problem, options.seed)
    else:
        for problem in options.problem or PROBLEMS:
            compare_learners(problem, options.seed)


if __name__ == "__main__":
    main()
