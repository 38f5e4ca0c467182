"""The SDK on dosed ODEs, operators and PDEs."""

import numpy as np
import pandas as pd
import pytest

from kansmith import KansmithWarning, dataframes
from tests.support.client_data import (
    ELIMINATION_RATES,
    make_doses,
    make_integrals,
    make_subject,
    raises_code,
)

pytestmark = pytest.mark.filterwarnings("ignore::kansmith.KansmithWarning")


def test_per_series_constants_are_a_frame(dose_model):
    assert dose_model.per_series["ke"].to_dict() == pytest.approx(ELIMINATION_RATES, rel=0.03)
    assert dose_model.formula().constants == dose_model.dynamics["constants"]
    assert "lognormal" in str(dose_model)


def test_simulation_takes_events_constants_and_interval(dose_model):
    events = pd.DataFrame({"time": [0, 1], "amount": [10, 5], "every": [2, None]})
    options = {"events": events, "constants": {"ke": np.log(2)}}
    path = dose_model.simulate({"C": 0}, [0, 1, 2], **options).frame()
    assert list(path["C"]) == pytest.approx([10, 10, 15], rel=1e-4)
    path = dose_model.simulate({"C": 10}, [0, 4], series="q", interval=0.99).frame()
    assert list(path) == ["C", "C_lower", "C_upper"]
    assert path["C_lower"][4] < 10 * np.exp(-4 * 0.3) < path["C_upper"][4]


def test_history_frame_gives_doses_and_new_subjects_constant(dose_model):
    subject = make_subject("z", 0.33)
    with pytest.warns(KansmithWarning, match="2 value"):  # Those in the rows of the doses.
        simulation = dose_model.simulate(times=[6, 7, 8], history=subject[:7])
    assert simulation.constants["ke"] == pytest.approx(0.33, rel=0.03)
    assert simulation.states["C"] == pytest.approx(list(subject["C"][6:]), rel=0.04)
    with raises_code("invalid_request"):
        dose_model.simulate(times=[8, 9], history=make_doses())


def test_rates_include_jacobian(dose_model):
    rate = dose_model.constants.value["ke"]
    row = dose_model.rates({"C": 2}, derivatives=True).iloc[0].to_dict()
    assert row == pytest.approx({"C": -2 * rate, "d(C)/d(C)": -rate})


@pytest.mark.parametrize("chunk_bytes", [1, 700, 2**20])
def test_operator_chunks_keep_samples_whole(operator_model, monkeypatch, chunk_bytes):
    monkeypatch.setattr(dataframes, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(dataframes, "MAX_JSON_CELLS", 0)
    rows = make_integrals(5).sample(frac=1, random_state=0)
    predicted = operator_model.predict(rows, keep="x")
    pd.testing.assert_frame_equal(predicted, rows[["x", "u"]], atol=1e-5)


def test_operator_summary_has_relative_error(operator_model):
    assert f"u {operator_model.operator['relative_error']['u']:.2g}" in str(operator_model)


def test_pde_is_solved_without_dataset(pde_model):
    assert pde_model.dataset_id is None
    assert pde_model.predict(np.array([[1.0]]))["u"][0] == pytest.approx(np.sin(1), abs=2e-3)
    assert "x=2: u = sin(2)" in str(pde_model)
