"""Prepare the figures of a model and a dataset, for the library and the service alike."""

from functools import partial
from typing import Any

from kan_engine.data.sources import Source, parse_source
from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.plots.canvas import Drawing, render_plot
from kan_engine.plots.curve import draw_curves
from kan_engine.plots.sampling import find_training_split, read_recording, sample_table
from kan_engine.plots.table_panels import build_table_panels
from kan_engine.plots.trajectory_panels import build_trajectory_panels
from kan_engine.spec.base import InputError
from kan_engine.spec.figures import CurveSpec, ImageFormat, Theme
from kan_engine.spec.tables import ClassificationTask
from kan_engine.spec.training import SplitSpec


def plot_curve(
    model: Model,
    data: Source,
    *,
    format: ImageFormat = "svg",
    theme: Theme = "light",
    **options: Any,
) -> bytes:
    """Return an image of the data with its error bars, the fitted curve, its band and residuals.

    Held-out and down-weighted rows are marked if `data` is the table that the model was trained on.

    Args:
        options: The fields of `CurveSpec`: `x`, `y`, `xscale`, `yscale` and `interval`.
    """
    spec, source = CurveSpec(**options), parse_source(data)
    drawing = prepare_curves(model, source, find_training_split(model, source), spec)
    return render_plot(drawing, format, theme)


def prepare_curves(
    model: Model, source: Source, split: SplitSpec | None, spec: CurveSpec
) -> Drawing:
    """`split` is the model's, if `source` is its own dataset."""
    if isinstance(model, OdeModel):
        content = build_trajectory_panels(model, read_recording(source, model.card, split), spec)
    elif isinstance(model.card.task, ClassificationTask):
        raise InputError("wrong_model_kind", "A classifier has no curve. Ask for plots/fit.")
    elif isinstance(model, PointwiseModel):
        content = build_table_panels(model, sample_table(source, model.card, split), spec)
    else:
        raise InputError("wrong_model_kind", f"This is {model.description}, which has no curve.")
    return partial(draw_curves, model.card, content, spec)
