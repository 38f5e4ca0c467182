"""Convolutional KANs on scikit-learn's digits, and beside a plain KAN on generated spectra."""

import time

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from kan_engine import fit
from kan_engine.spec.network import NetworkSpec

DIGITS_NETWORK = {
    "input_shape": [8, 8],
    "layers": [
        {"kind": "conv", "width": 6, "kernel": 3},
        {"kind": "conv", "width": 8, "kernel": 3, "stride": 2},
        {"kind": "add"},
    ],
}
CHANNEL_COUNT = 100


def make_spectra(row_count: int, seed: int) -> pd.DataFrame:
    """A narrow peak, whose height is the target, and a broad one. Both can be anywhere."""
    rng = np.random.default_rng(seed)
    channels = np.arange(CHANNEL_COUNT)
    heights = rng.uniform(0.2, 1.0, (2, row_count, 1))
    centers = rng.uniform(15, CHANNEL_COUNT - 15, (2, row_count, 1))
    widths = np.array([2.0, 8.0])[:, None, None]
    signal = (heights * np.exp(-0.5 * ((channels - centers) / widths) ** 2)).sum(axis=0)
    signal += rng.normal(0, 0.02, signal.shape)
    return pd.DataFrame(signal).add_prefix("channel_").assign(height=heights[0, :, 0])


def time_fit(frame: pd.DataFrame, task: dict, network: dict, seed: int, **settings):
    start = time.process_time()
    spec = {"task": task, "network": network, "split": {"test": 0.25, "seed": seed}, "seed": seed}
    return fit(frame, spec | settings).model.card, time.process_time() - start


def score_digits(seeds: range) -> None:
    frame = load_digits(as_frame=True).frame
    for seed in seeds:
        task = {"kind": "classification", "target": "target"}
        card, seconds = time_fit(frame, task, DIGITS_NETWORK, seed)
        print(f"digits, seed {seed}: {card.metrics.held_out.accuracy:.2%} in {seconds:.1f} s")


def score_spectra(seeds: range) -> None:
    task = {"kind": "regression", "targets": ["height"]}
    for seed in seeds:
        frame = make_spectra(800, seed)
        card, seconds = time_fit(frame, task, {"input_shape": [CHANNEL_COUNT]}, seed)
        candidates = [
            NetworkSpec.model_validate({"layers": [{"kind": "add", "width": n}, {"kind": "add"}]})
            for n in range(1, 10)
        ]
        plain = min(
            candidates,
            key=lambda n: abs(n.count_parameters(CHANNEL_COUNT, 1).parameters - card.parameters),
        )
        for name, (result, cost) in {
            "convolutional": (card, seconds),
            "plain": time_fit(frame, task, plain.model_dump(), seed),
        }.items():
            print(
                f"spectra, seed {seed}, {name}, {result.parameters} parameters: "
                f"RMSE {result.metrics.held_out.rmse:.4f} in {cost:.1f} s"
            )


if __name__ == "__main__":
    score_digits(range(5))
    score_spectra(range(3))
