"""The counts in the LeanKAN paper (Koenig, Kim and Deng, 2025) come back from the service."""

import pytest
import torch

from kan_engine import Network, NetworkSpec
from tests.support.api import assert_problem

ADD = {"kind": "add"}


@pytest.mark.parametrize(
    ("size", "grid", "layers", "parameters"),
    [
        (4, 4, [{"kind": "lean", "multiplied": 2}], 80),
        (4, 4, [{"kind": "mult", "additive": 2, "order": 2}], 120),
        (2, 5, [ADD | {"width": 10}, ADD], 240),
        (2, 5, [ADD | {"width": 10}, {"kind": "lean", "multiplied": 5}], 240),
        (2, 5, [{"kind": "mult", "width": 10, "additive": 5}, ADD], 300),
        (2, 5, [{"kind": "dense", "width": 50}, {"kind": "dense"}], 252),
        (2, 4, [ADD | {"width": 5}, {"kind": "lean", "multiplied": 3}], 100),
        (2, 4, [{"kind": "mult", "width": 4, "additive": 2}, ADD], 100),
    ],
)
def test_count_matches_paper_and_built_network(api, size, grid, layers, parameters):
    network = {"basis": "rbf", "grid": grid, "layers": layers}
    body = {"inputs": size, "outputs": size, "networks": [network]}
    (count,) = api.json("POST", "/v1/parameter-counts", json=body)["data"]
    built = Network.build(NetworkSpec(**network), torch.eye(size).double(), outputs=size)
    assert count["parameters"] == parameters == built.weights.numel()
    assert sum(layer["parameters"] for layer in count["layers"]) == parameters


def test_error_identifies_invalid_network(api):
    networks = [{"layers": [ADD]}, {"layers": [{"kind": "lean", "multiplied": 9}]}]
    reply = api.post("/v1/parameter-counts", json={"inputs": 2, "outputs": 1, "networks": networks})
    assert assert_problem(reply, 422, "invalid_network").startswith("Network 2: Layer 1")
