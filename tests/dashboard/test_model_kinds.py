"""PDEs, operators and convolutional networks, from their setup form to their model's page."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    IMAGE_NAME,
    PHONE_VIEWPORT,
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


def test_pde_is_solved_without_dataset_and_failure_is_shown_first(page):
    page.get_by_role("link", name="Solve a PDE").click()
    for name in ("coordinate 2", "condition 3", "condition 2"):
        get_button(page, f"Remove {name}").click()
    get_field(page, "Equations").fill("diff(u, t) = -rate*u")
    get_field(page, "Equation (condition 1)").fill("u = 1")
    get_field(page, "Where (condition 1)").fill("t")
    expect(page.get_by_role("alert")).to_contain_text("Condition 1")
    get_field(page, "Where (condition 1)").fill("t = 0")
    get_field(page, "Value of rate").fill("2")
    get_field(page, "Tolerance").fill("1e-12")
    submit_setup(page, max_steps=1, button_name="Solve")
    expect(page.get_by_role("alert")).to_contain_text("converge")

    page.get_by_role("link", name="Set up another run").click()
    expect(get_field(page, "Value of rate")).to_have_value("2")
    get_field(page, "Tolerance").fill("1e-3")
    submit_setup(page, max_steps=100, button_name="Solve")
    expect(get_table(page, "Equations and conditions")).to_contain_text("t = 0")
    get_field(page, "t").fill("1")
    get_button(page, "Predict").click()
    expect(page.locator(".prediction dd")).to_have_text(re.compile(r"^0\.13[456]\d*$"))
    expect_plots(page, 2)
    assert page.get_by_text("Edit edges").count() == 0
    page.set_viewport_size(PHONE_VIEWPORT)
    assert_fits_viewport(page)


@pytest.mark.slow
def test_pde_constant_is_fitted_to_measurements(page):
    skip_plots(page)
    time = np.linspace(0, 1, 20)
    level = np.exp(-2 * time) + np.random.default_rng(0).normal(0, 1e-3, 20)
    upload_file(page, pd.DataFrame({"t": time, "u": level}))
    get_field(page, "Fit a PDE").check()
    get_field(page, "Equations").fill("diff(u, t) = -rate*u")
    get_field(page, "Initial guess of rate").fill("1")
    submit_setup(page, max_steps=100)
    value = get_table(page, "Fitted constants").locator("[data-label=Value]")
    assert float(value.text_content()) == pytest.approx(2, rel=0.01)
    expect(page.locator(".scores")).to_contain_text("Measured RMSE")


@pytest.mark.slow
def test_operator_roles_are_proposed_and_file_is_predicted(page):
    x, sample = np.tile(np.linspace(0, 1, 8), 20), np.repeat(np.arange(20), 8)
    offset, slope = np.random.default_rng(0).normal(size=(2, 20))[:, sample]
    table = pd.DataFrame({"sample": sample, "x": x, IMAGE_NAME: offset + slope * x})
    integral = offset * x + slope * x**2 / 2
    upload_file(page, table.assign(u=integral))
    get_field(page, "Learn an operator").check()
    submit_setup(page, max_steps=5)
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Operator from {IMAGE_NAME} to u")
    expect(page.locator(".scores")).to_contain_text("Relative error of u")
    rows = {"name": "rows.csv", "mimeType": "text/csv", "buffer": table.to_csv().encode()}
    page.get_by_label("Rows to predict").set_input_files(rows)
    predicted = pd.read_csv(io.BytesIO(download_file(page, "Download predictions")))
    np.testing.assert_allclose(predicted["u"], integral, atol=0.01)
    expect_plots(page, 2)


@pytest.mark.slow
def test_convolutional_classifier_is_set_up_and_optimized(page):
    skip_plots(page)
    spectra = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 30))).add_prefix("nm_")
    upload_file(page, spectra.assign(label=["p", "q"] * 20))
    get_field(page, "Set the layers").check()
    get_field(page, "Input shape").fill("30")
    layer = page.get_by_role("group", name="Layer 1")
    get_field(layer, "Kind").select_option("conv")
    get_field(layer, "Pool").select_option("true")
    get_field(layer, "Kernel").fill("4")
    expect(page.locator(".total")).to_contain_text(f"{(4 * 5 + 5) * 6} parameters")
    submit_setup(page, max_steps=2)
    expect(page.get_by_label("Rows to predict")).to_be_visible()
    assert page.get_by_text("Edit edges").count() == 0
    open_section(page, "Limits and fixed inputs")
    get_field(page, "Values of nm_0").fill("0.25")
    get_field(page, "Prediction").select_option("label_probability_q")
    get_button(page, "Find the inputs").click()
    expect(page.get_by_label("Best inputs").locator("dd").first).to_have_text("0.25")
