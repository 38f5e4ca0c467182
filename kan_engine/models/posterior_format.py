"""The optional key "posterior" of a table model's state. See `file_format` for the rules."""

import numpy as np

from kan_engine.archive import State
from kan_engine.models.posterior import Posterior


def write_posterior(posterior: Posterior | None) -> State:
    if posterior is None:
        return {}
    stored = {
        "factor": posterior.factor,
        "reference_stds": posterior.reference_stds.tolist(),
        "degrees_of_freedom": posterior.degrees_of_freedom,
    }
    return {"posterior": stored}


def read_posterior(state: State) -> Posterior | None:
    if (stored := state.get("posterior")) is None:
        return None
    reference_stds = np.array(stored["reference_stds"], float)
    return Posterior(stored["factor"], reference_stds, float(stored["degrees_of_freedom"]))
