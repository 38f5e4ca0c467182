"""Helpers for tests of the formula search on tables."""

import numpy as np

import kan_engine


def find_model(frame, target="y", **task):
    """Return the formula model. The baseline network trains for one step."""
    spec = {"task": {"kind": "regression", "targets": [target], **task}, "formula": True}
    spec |= {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 1}}
    return kan_engine.fit(frame, spec).formula_model


def sample_noise(row_count, std):
    return std * np.random.default_rng(1).standard_normal(row_count)
