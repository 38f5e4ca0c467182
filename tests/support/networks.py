"""Random networks and inputs, and the tolerance within which backends must agree."""

import torch
from hypothesis import strategies as st

from kan_engine import NetworkSpec
from kan_engine.spec.network import BASES

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-4}


def draw_inputs(dtype=torch.float64, rows=150, columns=3):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(rows, columns, generator=generator, dtype=torch.float64) / 2).to(dtype)


def assert_all_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        tolerance = TOLERANCES[actual_tensor.dtype] * (1 + float(expected_tensor.abs().max()))
        torch.testing.assert_close(actual_tensor, expected_tensor, atol=tolerance, rtol=0)


@st.composite
def network_specs(draw):
    layers, fan_in = [], 3
    for width in draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)):
        options = {
            "add": {},
            "mult": {"additive": st.integers(0, width), "order": st.integers(1, 4)},
            "lean": {"multiplied": st.integers(0, fan_in)},
            "dense": {"activation": st.sampled_from(["tanh", "silu", "relu", "none"])},
        }
        kind = draw(st.sampled_from(list(options)))
        layers.append({"kind": kind, "width": width} | draw(st.fixed_dictionaries(options[kind])))
        fan_in = width
    return NetworkSpec(
        basis=draw(st.sampled_from(list(BASES))),
        grid=draw(st.integers(2, 8)),
        degree=draw(st.integers(2, 5)),
        normalizer=draw(st.sampled_from(["tanh", "softsign", "none"])),
        layers=layers,
    )
