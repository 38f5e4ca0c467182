"""The plot of an operator model."""

from functools import partial

from fastapi import Response

from service.context import Ctx
from service.model_cache import RequestedModel
from service.routes.plots import (
    IMAGE_RESPONSE,
    MODEL_PLOT_POLICY,
    DatasetChoice,
    Image,
    make_wrong_plot_error,
    open_plotted_dataset,
)
from service.routing import create_router

router = create_router("pictures")


@router.get("/models/{model_id}/plots/samples", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_samples(
    loaded: RequestedModel, ctx: Ctx, image: Image, dataset_id: DatasetChoice = None
) -> Response:
    """An operator's predictions against the data, for its best, median and worst samples."""
    from kan_engine.models.operator import OperatorModel
    from kan_engine.plots.operator import draw_samples

    if not isinstance(model := loaded.model, OperatorModel):
        raise make_wrong_plot_error(model)
    file, split = open_plotted_dataset(ctx, loaded.id, dataset_id)
    return image.render_response(partial(draw_samples, model, file, split))
