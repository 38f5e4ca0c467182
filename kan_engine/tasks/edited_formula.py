"""The formula model of an edited network whose edges are all fixed functions."""

import numpy as np

from kan_engine.models.base import Model
from kan_engine.networks.network import Network
from kan_engine.simplify.composition import compose_expressions, is_symbolic
from kan_engine.spec.expression import Expression
from kan_engine.tasks.base import Fitted, Job, NoFormulaError, SupportsFormulas
from kan_engine.tasks.formula_run import is_no_worse


def attach_formula(task: SupportsFormulas, job: Job, model: Model) -> Fitted:
    """Return an edited model, with its formula model if it has one."""
    networks = model.describe_structure().networks
    if len(networks) != 1 or not is_symbolic(networks[0]) or job.progress.stop_reason == "canceled":
        return Fitted(model, None, model)
    try:
        with np.errstate(all="ignore"):
            formula = task.build_formula_model(job, model, networks[0])
    except NoFormulaError as reason:
        model = model.with_notices(f"Every edge is fixed, but there is no formula, as {reason}.")
        return Fitted(model, None, model)
    formula = formula.with_card(notices=model.card.notices)
    return Fitted(formula if is_no_worse(formula, model) else model, formula, model)


def compose_outputs(network: Network, inputs: list[Expression]) -> list[Expression]:
    """Return the network's outputs in terms of `inputs`, or raise `NoFormulaError`."""
    if (outputs := compose_expressions(network, inputs)) is None:
        raise NoFormulaError("it would be too long to read. Sparsify and prune first")
    return outputs
