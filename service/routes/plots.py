"""Plots of models, runs and comparisons. They are drawn in job processes."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from fastapi import Depends, Query, Response
from sqlalchemy import select

from kan_engine.spec.base import ColumnName, InputError
from kan_engine.spec.figures import DEFAULT_BAND_COVERAGE, AxisScale, CurveSpec, ImageFormat, Theme
from kan_engine.spec.metrics import StepMetrics
from kan_engine.spec.tables import TableTask
from kan_engine.spec.training import SplitSpec
from kan_store.tables import Comparison, Dataset, Model, Run, Step
from service.comparisons import describe_comparison
from service.context import Context, Ctx
from service.events import STEP_COLUMNS
from service.ingest.storage import open_dataset
from service.jobs.costs import estimate_fixed_cost
from service.model_cache import RequestedModel
from service.model_costs import estimate_model_cost
from service.routing import RoutePolicy, create_router
from service.schemas import Id

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

    from kan_engine.models.base import Model as EngineModel
    from kan_engine.plots.canvas import Drawing

_DATA_PLOTS = {"table": "fit", "ode": "trajectories", "pde": "solution", "operator": "samples"}
"""The plot that compares a model with its data, by the model's kind."""

router = create_router("pictures")

PLOT_SECONDS = 0.5
MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "pdf": "application/pdf"}
IMAGE_RESPONSE: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
}
PLOT_POLICY = RoutePolicy(cost=estimate_fixed_cost(PLOT_SECONDS))
MODEL_PLOT_POLICY = RoutePolicy(cost=estimate_model_cost(PLOT_SECONDS))

DatasetChoice = Annotated[Id | None, Query(description="Default: the one it was trained on.")]


class ImageOptions(NamedTuple):
    format: ImageFormat
    theme: Theme

    def render_response(self, drawing: Drawing) -> Response:
        from kan_engine.plots.canvas import render_plot

        content = render_plot(drawing, self.format, self.theme)
        return Response(content, media_type=MEDIA_TYPES[self.format])


async def _parse_image_options(format: ImageFormat = "svg", theme: Theme = "light") -> ImageOptions:
    return ImageOptions(format, theme)


Image = Annotated[ImageOptions, Depends(_parse_image_options)]


async def _parse_curve_options(
    x: Annotated[
        tuple[ColumnName, ...],
        Query(max_length=100, description="Inputs, one a panel. Default: the most important."),
    ] = (),
    y: Annotated[
        tuple[ColumnName, ...], Query(max_length=100, description="Targets or states.")
    ] = (),
    xscale: AxisScale = "auto",
    yscale: AxisScale = "auto",
    interval: Annotated[
        float, Query(gt=0, lt=1, description="The coverage of the bands.")
    ] = DEFAULT_BAND_COVERAGE,
) -> CurveSpec:
    return CurveSpec(x=x, y=y, xscale=xscale, yscale=yscale, interval=interval)


Curves = Annotated[CurveSpec, Depends(_parse_curve_options)]


@router.get("/models/{model_id}/plots/network", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_network(
    loaded: RequestedModel,
    image: Image,
    member: Annotated[int, Query(ge=0, description="Of an ensemble, from 0.")] = 0,
) -> Response:
    """The network with each edge's curve. Of a wide layer, the most important nodes."""
    from kan_engine.simplify.listing import list_edges
    from service.plots.network import draw_network

    return image.render_response(partial(draw_network, list_edges(loaded.model, member)))


@router.get("/models/{model_id}/plots/fit", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_fit(
    loaded: RequestedModel, ctx: Ctx, image: Image, dataset_id: DatasetChoice = None
) -> Response:
    """Predicted against actual, with residuals; for a classifier, its confusion matrix."""
    from kan_engine.plots.fit import draw_fit
    from kan_engine.plots.sampling import sample_table

    if not isinstance((model := loaded.model).card.task, TableTask):
        raise make_wrong_plot_error(model)
    file, split = open_plotted_dataset(ctx, loaded.id, dataset_id)
    return image.render_response(partial(draw_fit, model, sample_table(file, model.card, split)))


@router.get("/models/{model_id}/plots/curve", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_curve(
    loaded: RequestedModel, ctx: Ctx, image: Image, spec: Curves, dataset_id: DatasetChoice = None
) -> Response:
    """The data with its error bars, the fitted curve, its bands and the residuals."""
    from kan_engine.plots.figures import prepare_curves

    file, split = open_plotted_dataset(ctx, loaded.id, dataset_id)
    return image.render_response(prepare_curves(loaded.model, file, split, spec))


@router.get("/models/{model_id}/plots/trajectories", **IMAGE_RESPONSE)
@MODEL_PLOT_POLICY
def plot_trajectories(
    loaded: RequestedModel,
    ctx: Ctx,
    image: Image,
    dataset_id: DatasetChoice = None,
    series_offset: Annotated[int, Query(ge=0, description="How many series to skip.")] = 0,
) -> Response:
    """The measurements, the model's path and forecast, and a phase portrait."""
    from kan_engine.models.ode import OdeModel
    from kan_engine.plots.sampling import read_recording
    from kan_engine.plots.trajectories import draw_trajectories

    if not isinstance(model := loaded.model, OdeModel):
        raise make_wrong_plot_error(model)
    file, split = open_plotted_dataset(ctx, loaded.id, dataset_id)
    recording = read_recording(file, model.card, split)
    drawing = partial(draw_trajectories, model, recording, series_offset=series_offset)
    return image.render_response(drawing)


@router.get("/runs/{run_id}/plots/loss", **IMAGE_RESPONSE)
@PLOT_POLICY
def plot_loss(run_id: str, ctx: Ctx, image: Image) -> Response:
    """The loss at each step so far."""
    from service.plots.loss import draw_loss

    with ctx.open_session() as session:
        run = ctx.get_owned(session, Run, run_id)
        query = select(*STEP_COLUMNS).where(Step.run_id == run.id).order_by(Step.step)
        steps = [StepMetrics(**row) for row in session.execute(query).mappings()]
    return image.render_response(partial(draw_loss, steps, run.spec.task.kind == "classification"))


@router.get("/comparisons/{comparison_id}/plots/errors", **IMAGE_RESPONSE)
@PLOT_POLICY
def plot_errors(comparison_id: str, ctx: Ctx, image: Image) -> Response:
    """Held-out error against parameters, with the Pareto front and the fitted orders."""
    from service.plots.errors import draw_errors

    with ctx.open_session() as session:
        comparison = ctx.get_owned(session, Comparison, comparison_id)
        report = describe_comparison(ctx, session, comparison)
    return image.render_response(partial(draw_errors, report))


def make_wrong_plot_error(model: EngineModel) -> InputError:
    plot = _DATA_PLOTS.get(model.kind)
    advice = f"Ask for plots/{plot}." if plot else "It has no plot of this kind."
    return InputError("wrong_model_kind", f"This is {model.description}. {advice}")


def open_plotted_dataset(
    ctx: Context, model_id: str, dataset_id: str | None
) -> tuple[ParquetFile, SplitSpec | None]:
    """Return the dataset's file, and the model's split if it was trained on that dataset."""
    with ctx.open_session() as session:
        model = ctx.get_owned(session, Model, model_id)
        if not (dataset_id := dataset_id or model.dataset_id):
            raise InputError(
                "no_dataset", 'The model\'s dataset is not on this server. Give a "dataset_id".'
            )
        dataset = ctx.get_owned(session, Dataset, dataset_id)
    split = model.split if dataset_id == model.dataset_id else None
    return open_dataset(ctx.store.blobs, dataset), split
