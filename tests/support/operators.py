"""Small operator problems with known solutions."""

import numpy as np
import pandas as pd

TASK = {
    "kind": "operator",
    "sample": "sample",
    "coordinates": ["x"],
    "functions": ["a"],
    "targets": ["u"],
}
GRID = np.linspace(0, 1, 24)


def make_antiderivatives(sample_count=40, x=GRID, seed=0):
    """Sums of three cosines and their integrals. `x` is one grid, or one row for each sample."""
    amplitudes = np.random.default_rng(seed).normal(size=(sample_count, 1, 3))
    x = np.broadcast_to(x, (sample_count, np.shape(x)[-1]))
    frequencies = np.array([1.0, 3.0, 5.0])
    phases = x[..., None] * frequencies
    return pd.DataFrame(
        {
            "sample": np.arange(sample_count).repeat(x.shape[1]),
            "x": x.ravel(),
            "a": (amplitudes * np.cos(phases)).sum(axis=2).ravel(),
            "u": (amplitudes * np.sin(phases) / frequencies).sum(axis=2).ravel(),
        }
    )


def make_heat_solutions(sample_count=30, x=GRID[::2], t=GRID[::3], seed=0):
    """u_t = 0.1 u_xx + source from the initial condition a(x). The second target is q = u_x."""
    rows = pd.MultiIndex.from_product([range(sample_count), t, x], names=["sample", "t", "x"])
    frame = rows.to_frame(index=False)
    first, second, source = np.random.default_rng(seed).normal(size=(3, sample_count))[
        :, frame["sample"]
    ]
    decays = np.exp(-0.1 * frame.t), np.exp(-0.9 * frame.t)
    return frame.assign(
        a=first * np.sin(frame.x) + second * np.sin(3 * frame.x),
        source=source,
        u=first * decays[0] * np.sin(frame.x)
        + second * decays[1] * np.sin(3 * frame.x)
        + source * frame.t,
        q=first * decays[0] * np.cos(frame.x) + 3 * second * decays[1] * np.cos(3 * frame.x),
    )


def measure_error(model, frame, target="u"):
    """The relative L2 error over all rows."""
    predicted = model.predict(frame.drop(columns=target)).columns[target]
    return np.linalg.norm(predicted - frame[target]) / np.linalg.norm(frame[target])
