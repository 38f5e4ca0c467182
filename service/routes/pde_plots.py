"""The plots of a PDE's solution."""

from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Query, Response

from kan_engine.spec.base import InputError
from kan_engine.spec.pde import MAX_COORDINATES
from service.model_cache import RequestedModel
from service.routes.plots import IMAGE_RESPONSE, MODEL_PLOT_POLICY, Image, make_wrong_plot_error
from service.routing import create_router

if TYPE_CHECKING:
    from kan_engine.models.base import Model
    from kan_engine.models.pde import PdeModel

router = create_router("pictures")


async def _parse_section(
    at: Annotated[
        tuple[str, ...],
        Query(max_length=MAX_COORDINATES, description="A coordinate to fix, such as `t:0.5`."),
    ] = (),
) -> dict[str, float]:
    try:
        return {name: float(value) for name, _, value in (text.rpartition(":") for text in at)}
    except ValueError:
        detail = 'Each "at" is a coordinate, a colon and a number, such as t:0.5.'
        raise InputError("invalid_section", detail) from None


Section = Annotated[dict[str, float], Depends(_parse_section)]


@router.get("/models/{model_id}/plots/solution", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_solution(loaded: RequestedModel, image: Image, at: Section) -> Response:
    """Each field of a PDE's solution, on a line or a plane through its domain."""
    from kan_engine.plots.pde import prepare_solution

    return image.render_response(prepare_solution(_require_pde_model(loaded.model), at))


@router.get("/models/{model_id}/plots/residual", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_residual(loaded: RequestedModel, image: Image, at: Section) -> Response:
    """Each equation's residual, relative to the size of its terms."""
    from kan_engine.plots.pde import prepare_residual

    return image.render_response(prepare_residual(_require_pde_model(loaded.model), at))


def _require_pde_model(model: Model) -> PdeModel:
    from kan_engine.models.pde import PdeModel

    if not isinstance(model, PdeModel):
        raise make_wrong_plot_error(model)
    return model
