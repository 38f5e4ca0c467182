"""After the fit: the report on constants, figures, optimisation, scores, rankings and doses."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    IMAGE_NAME,
    PHONE_VIEWPORT,
    SCRIPT_NAME,
    assert_fits_viewport,
    download_file,
    expect_plots,
    get_button,
    get_field,
    get_table,
    open_section,
    skip_plots,
    submit_setup,
    upload_file,
)


def create_kinetics(offset=0.0):
    substrate = np.geomspace(0.1, 20, 24)
    rate = 7.4 * substrate / (1.3 + substrate) + np.random.default_rng(0).normal(0, 0.03, 24)
    return pd.DataFrame({"S": substrate, "v": rate + offset, "v_sd": np.tile([0.03, 0.031], 12)})


def create_doses():
    """Four subjects get 100 at times 0 and 6, into a depot that is not measured."""
    rng, rows = np.random.default_rng(0), []
    for subject, ke in zip(("a", "b", "c", SCRIPT_NAME), (0.1, 0.15, 0.2, 0.3), strict=True):
        rows += [{"subject": subject, "t": time, "amount": 100} for time in (0, 6)]
        for time in (0.5, 1, 2, 4, 7, 12):
            ages = np.maximum([time, time - 6], 0)
            level = 4 / (1.2 - ke) * (np.exp(-ke * ages) - np.exp(-1.2 * ages)).sum()
            rows.append({"subject": subject, "t": time, "C": level + rng.normal(0, 0.01)})
    return pd.DataFrame(rows)


def read_number(locator):
    return float(re.match(r"[\d.]+", locator.text_content())[0])


def test_typed_formula_is_reported_inverted_and_scored(page, api):
    api.upload(create_kinetics(offset=1), f"{IMAGE_NAME}.csv")
    upload_file(page, create_kinetics())
    for section in ("Units", "Type an equation", "Held-out rows"):
        open_section(page, section)
    for label, text in {"Unit of S": "mM", "Unit of v": "mM/s", "Folds": "2"}.items():
        get_field(page, label).fill(text)
    get_field(page, "v =").fill("top*S/(half + S)")
    run = api.wait(submit_setup(page, max_steps=200))
    expect(page.get_by_role("link", name="2 of 2 folds done")).to_be_visible()
    expect(page.locator(".scores")).to_contain_text("on 24 out-of-fold rows")
    expect(get_table(page, "Folds").locator("[data-label=Rows]")).to_have_text(["12", "12", "24"])

    estimate = api.json("GET", f"/v1/models/{run['model_id']}")["formula"]["constants"]["top"]
    row = get_table(page, "Fitted constants").get_by_role("row", name="top")
    expect(row.locator("[data-label=Unit]")).to_have_text("mM/s")
    lower = read_number(row.locator("[data-label='95% interval']"))
    assert lower == pytest.approx(estimate["lower"], abs=1e-3)
    expect(page.get_by_role("region", name="Fitted constants")).to_contain_text("Reduced χ²")

    get_field(page, "S").fill("1.3")
    get_field(page, "Add derivatives").check()
    get_button(page, "Predict").click()
    derivative = read_number(get_table(page, "Derivatives").locator("td.numeric"))
    assert derivative == pytest.approx(7.4 / 4 / 1.3, rel=0.02)

    optimum = page.get_by_label("Best inputs").locator("dd")
    open_section(page, "Limits and fixed inputs")
    get_field(page, "Upper limit of S").fill("5")
    get_button(page, "Find the inputs").click()
    expect(optimum).to_have_text("5At its limit")
    get_field(page, "Goal").select_option("match")
    get_field(page, "Value to match").fill("3.7")
    get_button(page, "Find the inputs").click()
    expect(optimum).to_contain_text("95% interval")
    assert read_number(optimum) == pytest.approx(1.3, rel=0.03)

    expect(get_field(page, "Dataset")).to_contain_text(IMAGE_NAME)
    get_button(page, "Score").click()
    residuals = pd.read_csv(io.BytesIO(download_file(page, "Download the residuals")))
    assert residuals["v_residual"].mean() == pytest.approx(1, abs=0.02)

    with page.expect_response("**/plots/curve?xscale=linear*"):
        get_field(page, "Horizontal axis").select_option("linear")
    expect_plots(page, 1)
    with page.expect_request("**/report?xscale=linear"):
        assert b"half" in download_file(page, "HTML report")
    page.set_viewport_size(PHONE_VIEWPORT)
    assert_fits_viewport(page)


@pytest.mark.slow
def test_equations_are_ranked_under_their_labels(page):
    upload_file(page, create_kinetics())
    get_field(page, "Rank equations").check()
    line, saturation = (page.get_by_role("group", name=f"Equation {number}") for number in (1, 2))
    get_field(line, "v =").fill("slope*S")
    get_field(saturation, "v =").fill("top*S/(half + ")
    expect(page.get_by_role("alert")).to_contain_text("Equation 2: ")
    get_field(saturation, "v =").fill("top*S/(half + S)")
    get_field(saturation, "Label").fill(IMAGE_NAME)
    get_field(saturation, "Lower bound of half").fill("0")
    submit_setup(page, max_steps=200)
    expect(page.get_by_text("2 of 2 runs succeeded")).to_be_visible()
    ranking = get_table(page, "Ranking")
    expect(ranking.get_by_role("link")).to_have_text([IMAGE_NAME, "slope*S"])
    expect(ranking.locator("[data-label=Weight]")).to_have_text(["100%", "0%"])
    page.go_back()
    expect(get_field(saturation, "Lower bound of half")).to_have_value("0")


@pytest.mark.slow
def test_dosed_subjects_are_fitted_and_simulated_with_intervals(page):
    skip_plots(page)
    upload_file(page, table := create_doses())
    get_field(page, "Learn dynamics").check()
    for section in ("hidden states", "Known terms", "Known initial values", "Doses and resets"):
        open_section(page, section)
    get_field(page, "Hidden states").fill("gut")
    get_button(page, "Add an event").click()
    get_field(page, "State (event 1)").select_option("gut")
    get_field(page, "Initial C").fill("0")
    for state, rate in {"gut": "-ka*gut", "C": "ka*gut/V - ke*C"}.items():
        get_field(page, f"d({state})/dt =").fill(rate)
        get_field(page, f"Add a learned term to {state}").uncheck()
    get_field(page, "Per series: ke").check()
    task = submit_setup(page, max_steps=500)["spec"]["task"]
    assert (task["states"], task["events"][0]["column"]) == (["C"], "amount")
    open_section(page, "Each series")
    subject_cell = get_table(page, "Each series").get_by_role("row", name=SCRIPT_NAME)
    assert read_number(subject_cell.locator("td.numeric")) == pytest.approx(0.3, rel=0.05)

    def download_simulation():
        get_button(page, "Simulate").click()
        return pd.read_csv(io.BytesIO(download_file(page, "Download the path as CSV"))).iloc[-1]

    get_field(page, "Start from subject").select_option(SCRIPT_NAME)
    expect(get_field(page, "Every (event 1)")).to_have_value("6")
    get_field(page, "Interval").select_option("0.9")
    last = download_simulation()
    assert last["C_lower"] < last["C"] < last["C_upper"]
    assert last["C"] == pytest.approx(table["C"].iloc[-1], abs=0.03)

    open_section(page, "Change constants")
    get_field(page, "ke").fill("0.1")
    get_field(page, "Amount (event 1)").fill("200")
    assert download_simulation()["C"] == pytest.approx(2 * table["C"].iloc[7], rel=0.03)
    expect(page.locator(".chart path.band")).to_have_count(2)
    page.set_viewport_size(PHONE_VIEWPORT)
    assert_fits_viewport(page)
