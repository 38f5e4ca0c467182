"""The `Task` of learning an ODE from trajectories."""

import operator
from collections.abc import Callable
from functools import reduce

from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.networks.network import Network
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.expression import Expression, Number
from kan_engine.spec.formula import FormulaSpec
from kan_engine.tasks.base import FormulaSearchResult, Job, NoFormulaError, Task
from kan_engine.tasks.edited_formula import compose_outputs
from kan_engine.tasks.formula_run import MIN_R2, MIN_R2_RATIO, limit_search_time
from kan_engine.tasks.ode.diagnostics import check_usable_model
from kan_engine.tasks.ode.editing import edit_ode_model
from kan_engine.tasks.ode.fit import fit_ode
from kan_engine.tasks.ode.formulas.run import FormulaRun

DIRECT_TIME_FRACTION = 0.7
"""Of a time limit, for the search of the measurements. The rest is for that along the network."""
NETWORK_TIME_FRACTION = 0.6
SHORT_BASELINE_STEPS = 20
"""The network's default step limit, once a formula has explained the data."""


class OdeTaskRunner(Task):
    spec_classes = (OdeTask,)
    model_class = OdeModel

    def fit_model(self, job: Job) -> Model:
        model = fit_ode(job)
        if not job.spec.formula:  # A formula can succeed where the network failed.
            check_usable_model(model, is_continued=job.parent is not None)
        return model

    def edit_model(self, job: Job) -> Model:
        assert isinstance(job.parent, OdeModel)
        model, notices = edit_ode_model(job, job.parent)
        return model.with_notices(*notices)

    def search_formula(
        self, job: Job, spec: FormulaSpec, fit_network: Callable[[Job], Model]
    ) -> FormulaSearchResult:
        """Search the measurements directly. If that fails, search along the network's path."""
        progress, start_seconds, run = job.progress, job.progress.seconds, FormulaRun(job, spec)
        with (
            limit_search_time(progress, spec) as timeout_notices,
            progress.limit_budget(seconds=DIRECT_TIME_FRACTION * progress.seconds_left),
        ):
            direct_formula = run.search_measurements()
        if direct_formula:
            baseline = _fit_baseline(job, fit_network)
            return FormulaSearchResult(direct_formula, baseline, timeout_notices, is_preferred=True)
        seconds_left = spec.max_seconds - (progress.seconds - start_seconds)
        spec = spec.model_copy(update={"max_seconds": max(seconds_left, 0.0)})
        with progress.limit_budget(seconds=NETWORK_TIME_FRACTION * progress.seconds_left):
            network = fit_network(job)
        assert isinstance(network, OdeModel)
        with limit_search_time(progress, spec) as timeout_notices:
            is_canceled = progress.stop_reason == "canceled"
            found = None if is_canceled else run.search_along_network(network)
        if not found:
            check_usable_model(network, is_continued=job.parent is not None)
            return FormulaSearchResult(None, network, timeout_notices)
        formula, is_preferred = found
        formula_r2, network_r2 = (each.card.metrics.train.r2 or 0.0 for each in (formula, network))
        if not (is_preferred or spec.expressions or formula_r2 > MIN_R2):
            check_usable_model(network, is_continued=job.parent is not None)
        return FormulaSearchResult(
            formula,
            network,
            timeout_notices,
            # A chaotic simulation diverges from the data, so its scores cannot rank the models.
            is_preferred=is_preferred,
            # Both simulations may diverge before the held-out samples.
            fits_training_data=formula_r2 >= MIN_R2_RATIO * network_r2,
        )

    def build_formula_model(self, job: Job, model: Model, network: Network) -> Model:
        assert isinstance(model, OdeModel)
        rates = _compose_rates(model, network)
        if (formula := FormulaRun(job, FormulaSpec()).simplify_rates(model, rates)) is None:
            raise NoFormulaError("its simulation diverges")
        return formula


def _fit_baseline(job: Job, fit_network: Callable[[Job], Model]) -> Model:
    """Train the network: briefly, unless the run sets its effort."""
    if job.spec.network or job.spec.training.max_steps or job.parent:
        return fit_network(job)
    with job.progress.limit_budget(steps=SHORT_BASELINE_STEPS):
        network = fit_network(job)
    return network.with_notices(
        "This network trained only briefly, since a formula explains the data."
    )


def _compose_rates(model: OdeModel, network: Network) -> list[Expression]:
    """Return each state's whole rate, or the source term of a field."""
    scaling, field = model.scaling, model.function
    inputs = [scaling.build_expression(name) for name in model.task.network_inputs]
    outputs = compose_outputs(network, inputs)
    if model.task.field:
        return [scaling.invert_rate_expression(0, outputs[0])]
    if (projection := field.layout.output_projection) is not None:
        outputs = [
            reduce(operator.add, map(operator.mul, outputs, column.tolist()))
            for column in projection.T
        ]
    known_rates = field.known_rates
    rates = list(known_rates.expressions if known_rates else [Number(0.0)] * scaling.state_count)
    for state_index, output in zip(field.layout.output_indices[0], outputs, strict=True):
        rates[state_index] += scaling.invert_rate_expression(state_index, output)
    return rates
