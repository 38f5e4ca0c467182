"""Small networks with edits of every kind, made without training."""

import numpy as np
import torch

from kan_engine.networks.edited_network import LEARNED
from kan_engine.networks.network import Network
from kan_engine.simplify.draft import EditableNetwork
from kan_engine.spec.network import NetworkSpec

ROWS = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (80, 4)))
HIDDEN_LAYERS = [
    {"kind": "add", "width": 4},
    {"kind": "mult", "width": 4, "additive": 2, "order": 3},
    {"kind": "lean", "width": 4, "multiplied": 3},
]


def make_editable_network(basis, layers, outputs=2):
    return EditableNetwork(
        Network.build(NetworkSpec(basis=basis, layers=layers), ROWS, outputs), ROWS
    )


def fix_random_edges(editable, seed, fraction=1.0):
    rng = np.random.default_rng(seed)
    for layer_index, source, target in editable.find_edges(LEARNED):
        if rng.random() < fraction:
            function = str(rng.choice(["linear", "sin", "square", "gaussian", "atan"]))
            editable.layers[layer_index].fix_edge(
                source, target, function, rng.uniform(0.2, 0.7, 4).tolist()
            )


def make_randomly_edited_network(basis, hidden, seed):
    """Return an editable network with a random mix of fixed, removed and learned edges."""
    editable = make_editable_network(basis, [hidden, {"kind": "lean", "multiplied": 3}])
    fix_random_edges(editable, seed, fraction=0.4)
    rng = np.random.default_rng(seed)
    editable.remove_edges([rng.random(mask.shape) < 0.3 for mask in editable.make_empty_masks()])
    return editable
