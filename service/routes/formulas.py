"""The equations of a closed-form model: a formula, or an ODE that has only known terms."""

from kan_engine.expressions.printing import format_latex_name
from kan_engine.spec.card import ModelCard
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.expression import with_constants
from kan_engine.spec.formula import FormulaText
from kan_engine.spec.metrics import Metrics
from kan_store.tables import Model
from service.context import Ctx
from service.problems import Problem
from service.routing import create_router

router = create_router("models")


class FormulaReply(FormulaText):
    latex_equations: dict[str, str]
    """`latex` with left-hand sides."""
    metrics: Metrics
    """The scores of the formula itself."""


@router.get("/models/{model_id}/formula")
def get_formula(model_id: str, ctx: Ctx) -> FormulaReply:
    """A closed-form model's expressions, in the user's own names and units."""
    card = ctx.get(Model, model_id).card
    formula = card.formula or _describe_known_terms(card)
    if formula is None:
        raise Problem(
            404,
            "no_formula",
            'This model is a network. Submit a run with "formula": true, and ask its '
            '"formula_model_id".',
        )
    equations = {
        name: f"{_format_left_side(card, name)} = {right_side}"
        for name, right_side in formula.latex.items()
    }
    return FormulaReply(**dict(formula), latex_equations=equations, metrics=card.metrics)


def _describe_known_terms(card: ModelCard) -> FormulaText | None:
    """Return the rates of an ODE model that has no network, with their fitted constants."""
    task = card.task
    if card.network or not isinstance(task, OdeTask) or not card.dynamics:
        return None
    from kan_engine.symbolic.formatting import describe_formulas  # It loads torch.

    constants = card.dynamics.constants.items()
    values = {name: estimate.value for name, estimate in constants}
    rates = [with_constants(rate, values) for rate in task.build_known_rates() or ()]
    standard_errors = {name: estimate.standard_error for name, estimate in constants}
    formula = describe_formulas(
        dict(zip(task.all_states, rates, strict=True)), task.variables, standard_errors, {}
    )
    return formula.model_copy(update={"constants": card.dynamics.constants})


def _format_left_side(card: ModelCard, name: str) -> str:
    if not isinstance(card.task, OdeTask):
        return format_latex_name(name)
    return rf"\frac{{{_format_differential(name)}}}{{{_format_differential(card.task.time)}}}"


def _format_differential(name: str) -> str:
    symbol = format_latex_name(name)
    space = r"\:" if symbol.startswith(r"\text") else ""
    return rf"\mathrm{{d}}{space}{symbol}"
