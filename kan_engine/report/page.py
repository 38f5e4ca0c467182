"""One HTML page with a model's equation, constants, scores, figures, data and request."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, tostring

import pandas as pd

from kan_engine.data.profile import parse_frame, profile_frame
from kan_engine.data.sources import Source
from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.models.operator import OperatorModel
from kan_engine.models.pde import PdeModel
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.plots.canvas import Drawing, render_plot
from kan_engine.plots.figures import prepare_curves
from kan_engine.plots.fit import draw_fit
from kan_engine.plots.operator import draw_samples
from kan_engine.plots.pde import prepare_residual, prepare_solution
from kan_engine.plots.sampling import find_training_split, read_recording, sample_table
from kan_engine.plots.trajectories import draw_trajectories
from kan_engine.report import sections
from kan_engine.report.elements import create_element, create_note, create_section
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Profile
from kan_engine.spec.figures import CurveSpec
from kan_engine.spec.run import RunSpec
from kan_engine.spec.tables import ClassificationTask, TableTask
from kan_engine.spec.training import SplitSpec
from kan_engine.validation.scoring import score_model

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_UNDRAWABLE_CODES = ("nothing_to_draw", "too_large_to_plot")
_REBUILT_REQUEST_NOTE = (
    "The run's own request is not available. This one is rebuilt from the model, without the "
    "run's seed, training settings and bounds."
)


class ReportData(NamedTuple):
    """The dataset that a report shows."""

    source: Source
    profile: Profile
    split: SplitSpec | None
    """The model's, if this is its own dataset."""


def build_report(
    model: Model,
    data: pd.DataFrame | None = None,
    *,
    request: RunSpec | Mapping[str, Any] | None = None,
    title: str | None = None,
    **options: Any,
) -> str:
    """Return a self-contained HTML page on `model`. It has no script and loads nothing.

    Args:
        data: The table to summarise and plot. One that the model was not trained on is scored too.
        request: The spec that was given to `fit`. Default: as much of it as the model records.
        options: The fields of `CurveSpec`, for the curve figure.
    """
    report_data = None
    if data is not None:
        frame = parse_frame(data)
        report_data = ReportData(frame, profile_frame(frame), find_training_split(model, frame))
    document = None if request is None else serialize_request(RunSpec.model_validate(request))
    return render_report(model, report_data, document, title, CurveSpec(**options))


def serialize_request(spec: RunSpec) -> dict[str, Any]:
    """Return the fields that differ from their defaults, and those that select a default."""
    document = spec.model_dump(mode="json", exclude_defaults=True)
    document["task"] = {"kind": spec.task.kind} | document["task"]
    if "validation" in spec.split.model_fields_set:  # A typed equation has another default.
        document["split"] = document.get("split", {}) | {"validation": spec.split.validation}
    for name in ("network", "edits"):  # Their items are told apart by fields that have defaults.
        if name in document:
            document[name] = spec.model_dump(mode="json", exclude_none=True)[name]
    return document


def render_report(
    model: Model,
    data: ReportData | None,
    request: Mapping[str, Any] | None,
    title: str | None,
    curve_spec: CurveSpec,
) -> str:
    card = model.card
    is_other_dataset = data is not None and data.split is None
    dataset_scores = (
        score_model(model, data.source, limit=0).scores if data and is_other_dataset else None
    )
    outputs = [column.name for column in card.columns if column.role in ("target", "state")]
    title = title or f"Model of {', '.join(outputs[:5])}" + ", …" * (len(outputs) > 5)
    notices = [create_element("li", notice) for notice in card.notices]
    request_text = json.dumps(request or _rebuild_request(model), indent=2, ensure_ascii=False)
    body = create_element(
        "body",
        create_element("h1", title),
        create_note(f"A Kansmith report on {model.description}."),
        sections.describe_equations(card),
        sections.describe_constants(card),
        create_section("Figures", *_create_figures(model, data, curve_spec)),
        sections.describe_scores(card, dataset_scores),
        sections.describe_data(card, data.profile if data else None),
        sections.describe_outliers(card),
        create_section("Notices", create_element("ul", *notices) if notices else None),
        create_section(
            "Request",
            create_note("" if request else _REBUILT_REQUEST_NOTE),
            create_element("pre", request_text, id="request"),
        ),
    )
    policy = {"http-equiv": "Content-Security-Policy", "content": CONTENT_SECURITY_POLICY}
    head = create_element(
        "head",
        create_element("meta", charset="utf-8"),
        create_element("meta", **policy),
        create_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        create_element("title", title),
        create_element(
            "style", files("kan_engine.report").joinpath("style.css").read_text("utf-8")
        ),
    )
    page = create_element("html", head, body, lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _create_figures(model: Model, data: ReportData | None, spec: CurveSpec) -> Iterator[Element]:
    for description, prepare_drawing in _list_figures(model, data, spec).items():
        try:
            content = base64.b64encode(render_plot(prepare_drawing(), "svg", "light")).decode()
        except InputError as error:
            if error.code not in _UNDRAWABLE_CODES:
                raise
            yield create_element("p", f"{description}: not drawn. {error.detail}", class_="note")
            continue
        # As an image, an SVG shares no ids or styles with the page or with another figure.
        image = create_element("img", src=f"data:image/svg+xml;base64,{content}", alt=description)
        yield create_element("figure", image)


def _list_figures(
    model: Model, data: ReportData | None, spec: CurveSpec
) -> dict[str, Callable[[], Drawing]]:
    """Return a function that prepares each figure, by the figure's description."""
    card, figures = model.card, dict[str, Callable[[], Drawing]]()
    if isinstance(model, PdeModel):
        figures["Solution"] = partial(prepare_solution, model, {})
        figures["Residuals of the equations"] = partial(prepare_residual, model, {})
    if data is None:
        return figures
    source, _, split = data
    is_classifier = isinstance(card.task, ClassificationTask)
    if isinstance(model, OdeModel | PointwiseModel) and not is_classifier:
        figures["Fitted curve"] = partial(prepare_curves, model, source, split, spec)
    if isinstance(model, OdeModel):
        recording = read_recording(source, card, split)
        figures["Trajectories"] = lambda: partial(draw_trajectories, model, recording)
    elif isinstance(model, OperatorModel):
        figures["Samples"] = lambda: partial(draw_samples, model, source, split)
    elif isinstance(card.task, TableTask):
        has_one_number_input = [column.is_numeric for column in model.input_columns] == [True]
        if is_classifier or not has_one_number_input:  # Else the curve shows the same.
            sample = sample_table(source, card, split)
            figures["Predicted against actual"] = lambda: partial(draw_fit, model, sample)
    return figures


def _rebuild_request(model: Model) -> dict[str, Any]:
    card, fields = model.card, dict[str, Any]()
    if model.provenance:
        folds = card.metrics.cross_validation and len(card.metrics.cross_validation.folds)
        fields["split"] = model.provenance[-1].split.model_copy(update={"folds": folds})
    if card.formula and not getattr(card.task, "is_typed", False):
        is_named = card.formula.templates and not card.formula.symbols
        fields["formula"] = {"expressions": card.formula.templates} if is_named else True
    elif card.network and card.members == 1:
        fields["network"] = card.network
    return serialize_request(RunSpec(task=card.task, **fields))
