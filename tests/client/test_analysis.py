"""The SDK after a fit: constants, rankings, scores, derivatives, optima and figures."""

import copy
import pickle

import numpy as np
import pytest

from kansmith import KansmithWarning, RequestRefused
from kansmith.documents import Document
from tests.support.client_data import make_decay, raises_code

pytestmark = pytest.mark.filterwarnings("ignore::kansmith.KansmithWarning")


def test_constants_and_correlations_are_frames(decay_model, table_model):
    constants, correlations = decay_model.constants, decay_model.correlations
    assert list(constants.index) == list(correlations.index) == list(correlations) == ["a", "k"]
    assert (constants.lower < [5, 0.7]).all()
    assert (constants.upper > [5, 0.7]).all()
    assert 0.5 < correlations.loc["a", "k"] < correlations.loc["k", "k"] == pytest.approx(1)
    assert table_model.constants.empty
    assert table_model.correlations.empty
    assert table_model.per_series.empty


def test_summary_reports_intervals_and_statistics(decay_model):
    text, statistics = str(decay_model), decay_model.fit_statistics
    assert "95% interval" in text
    assert f"reduced {statistics.reduced_chi_square:.4g}" in text
    assert f"BIC {statistics.bic:.2f}" in text
    assert f"{statistics.correlations['a']['k']:.3f}" in text


def test_comparison_ranks_typed_equations(client):
    equations = {"line": "a + b*t", "decay": "a*exp(-k*t)"}
    comparison = client.compare(make_decay(), "y", equations=equations, bounds={"k": (0, 9)}).wait()
    ranking = comparison.frame()
    assert list(ranking.index) == ["decay", "line"]
    assert ranking.weight["decay"] == pytest.approx(1)
    assert list(comparison.model().constants.index) == ["a", "k"]
    assert comparison.model("line").id == ranking.model_id["line"]
    assert ranking.model_id["line"] in str(comparison)
    with raises_code("not_found"):
        comparison.model("cubic")


def test_scores_and_residuals_of_a_frame_leave_no_dataset(client, decay_model):
    frame = make_decay()[::4].assign(y=lambda f: f.y + 1)
    frame.iloc[1] = np.nan
    datasets = client.datasets.list()
    residuals, scores = decay_model.residuals(frame), decay_model.scores(frame)
    assert list(residuals.index) == list(frame.index)
    expected = frame.y - decay_model.predict(frame.fillna(0)).y
    assert residuals.y_residual.to_numpy() == pytest.approx(expected.to_numpy(), nan_ok=True)
    assert (scores.rows, scores.rmse) == (9, pytest.approx(np.sqrt(np.mean(expected**2))))
    with raises_code("missing_column"):
        decay_model.scores(frame.drop(columns="y"))
    assert client.datasets.list() == datasets


def test_folds_are_listed_and_summarized(client):
    run = client.fit(make_decay(), "y", formula="a*exp(-k*t)", folds=2)
    model = run.wait(progress=True)
    assert [(fold.parent_run_id, fold.fold) for fold in run.folds()] == [(run.id, 0), (run.id, 1)]
    assert "2 random folds" in str(model)


@pytest.mark.parametrize("row_count", [3, 600])
def test_derivatives_are_columns(decay_model, row_count):
    predicted = decay_model.predict({"t": np.linspace(0, 4, row_count)}, derivatives=True)
    expected = -decay_model.constants.value["k"] * predicted["y"].to_numpy()
    assert predicted["d(y)/d(t)"].to_numpy() == pytest.approx(expected)


def test_optimize_matches_a_value_and_warns_at_caller(decay_model):
    optimum = decay_model.optimize(match={"y": 2.5})
    lower, upper = optimum.input_intervals["t"]
    assert lower < np.log(2) / 0.7 < upper
    assert "95% interval" in str(optimum)
    with pytest.warns(KansmithWarning) as caught:
        decay_model.optimize(minimize="y", bounds={"t": (0, 9)})
    assert caught[0].filename == __file__


def test_saved_plot_has_format_of_suffix(decay_model, tmp_path):
    picture = decay_model.plot(x="t", data=make_decay()[:10])
    picture.save(tmp_path / "curve.pdf")
    assert (tmp_path / "curve.pdf").read_bytes().startswith(b"%PDF")
    assert picture.media_type == "image/svg+xml"
    assert pickle.loads(pickle.dumps(picture)) == picture
    with pytest.raises(RequestRefused, match="curve"):
        decay_model.plot("curv")


def test_refit_of_category_constant_is_refused(decay_model):
    model, selection = copy.copy(decay_model), {"column": "enzyme", "constants": {"mutant": "a"}}
    formula = model.document["formula"] | {"by_category": [selection]}
    model.document = Document(model.document, formula=formula)
    with raises_code("invalid_request"):
        model.fit()
