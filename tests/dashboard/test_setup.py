"""From a file to a queued run: reading, corrections, and the setup form."""

import os
import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support import jobs
from tests.support.browser import (
    get_button,
    get_field,
    open_section,
    skip_plots,
    submit_setup,
    upload_file,
)


def list_datasets(api):
    return api.json("GET", "/v1/datasets")["data"]


def read_again(page, button_name="Read again"):
    """Submit the corrections, and wait for the new dataset's page."""
    old_heading = page.get_by_role("heading", level=1).element_handle()
    get_button(page, button_name).click()
    old_heading.wait_for_element_state("hidden")
    open_section(page, "Read it another way")


@pytest.mark.slow
def test_rejected_file_is_corrected_and_corrections_survive_reload(page, api, tmp_path):
    file = tmp_path / "days.csv"
    file.write_text("day,code,y\n01/02/2024,7,1\n03/04/2024,8,2\n05/06/2024,-999,3\n")
    upload_file(page, file)
    expect(page.get_by_role("alert")).to_contain_text("“Dates: Day first”")
    get_field(page, "Dates").select_option("day_first")
    get_field(page, "Missing marks").fill("-999")
    read_again(page)

    page.reload()
    open_section(page, "Read it another way")
    expect(get_field(page, "Missing marks")).to_have_value(re.compile("-999"))
    page.get_by_role("combobox", name="y", exact=True).select_option("category")
    get_field(page, "The file").set_input_files(file)
    read_again(page)
    (dataset,) = list_datasets(api)
    types = [(column["type"], column["missing"]) for column in dataset["columns"]]
    assert types == [("datetime", 0), ("number", 1), ("category", 0)]


@pytest.mark.slow
def test_column_type_combines_with_another_sheet_and_can_be_cleared(page, api, tmp_path):
    with pd.ExcelWriter(file := tmp_path / "book.xlsx") as writer:
        pd.DataFrame({"gear": [1, 2], "load": [3, 4]}).to_excel(writer, sheet_name="A", index=False)
        second_sheet = pd.DataFrame({"gear": [5, 6], "heat": [7, 8]})
        second_sheet.to_excel(writer, sheet_name="B", index=False, startrow=2)
    upload_file(page, file)
    open_section(page, "Read it another way")
    for name in ("gear", "load"):
        page.get_by_role("combobox", name=name).select_option("category")
    get_field(page, "Sheet").select_option("B")
    read_again(page)
    (dataset,) = list_datasets(api)
    types = {column["name"]: column["type"] for column in dataset["columns"]}
    assert types == {"gear": "category", "heat": "number"}

    read_again(page, "Clear corrections")
    (dataset,) = list_datasets(api)
    assert (dataset["read_as"]["sheet"], dataset["columns"][0]["type"]) == ("A", "number")


@pytest.mark.slow
def test_file_changed_on_disk_is_requested_again_and_ranges_are_exact(page, tmp_path):
    (file := tmp_path / "log.csv").write_text('id,year\n1,"2007\n')
    upload_file(page, file)
    expect(page.get_by_text("log.csv was not read")).to_be_visible()
    file.write_text("id,year,x\n10001,2007,1.00001\n10004,2009,1.00004\n")
    os.utime(file, (0, 1e9))
    get_button(page, "Read again").click()
    expect(page.get_by_role("alert")).to_contain_text("Choose it again")
    get_field(page, "The file").set_input_files(file)
    get_button(page, "Read again").click()
    ranges = ["10001 to 10004", "2007 to 2009", "1.00001 to 1.00004"]
    expect(page.locator(".profile td small")).to_have_text(ranges)


@pytest.mark.slow
def test_parameter_count_follows_layers_and_errors_use_labels(page):
    skip_plots(page)
    upload_file(
        page, jobs.create_table().assign(kind=["p", "q", "r"] * 20)[["a", "b", "kind", "y"]]
    )
    alert, total = page.get_by_role("alert"), page.locator(".total")
    get_field(page, "Compare architectures").check()
    get_field(page, "Seeds").fill("500")
    get_button(page, "Train").click()
    expect(alert).to_have_text(re.compile(r"^Seeds: [^:]*100[^:]*$"))

    get_field(page, "Set the layers").check()
    expect(total).to_contain_text(f"{(5 * 5 + 5) * 6} parameters")
    page.get_by_role("checkbox", name="kind").uncheck()
    get_field(page, "Width").fill("0")
    expect(alert).to_contain_text("Width (layer 1): ")
    expect(get_field(page, "Width")).to_have_attribute("aria-invalid", "true")
    expect(total).to_be_empty()
    get_field(page, "Width").fill("3")
    get_button(page, "Add a layer").click()
    parameter_count = (2 * 3 + 3 * 5 + 5) * 6
    expect(total).to_contain_text(f"{parameter_count} parameters")

    get_field(page, "Also look for a formula").uncheck()
    submit_setup(page, max_steps=3)
    expect(page.locator(".scores")).to_contain_text(f"Parameters{parameter_count}")


@pytest.mark.slow
def test_split_weights_and_typed_equation_are_submitted_and_restored(page):
    skip_plots(page)
    table = jobs.create_table().assign(y=lambda t: 3 * t.a + np.exp(0.5 * t.b), w=[1, 2] * 30)
    upload_file(page, table.assign(part=["fit"] * 45 + ["check"] * 15))
    get_field(page, "Target").select_option("y")
    for section in ("row weights", "Type an equation", "Held-out rows"):
        open_section(page, section)
    get_field(page, "Row weights").select_option("w")
    get_field(page, "Test rows").select_option("marked")
    get_field(page, "Marker column").select_option("part")
    get_field(page, "Marker value").fill("check")
    get_field(page, "y =").fill("slope*a + exp(rate*b)")
    get_field(page, "Initial guess of rate").fill("0.4")
    get_field(page, "Set the layers").check()
    spec = submit_setup(page, max_steps=20)["spec"]
    assert (spec["task"]["inputs"], spec["task"]["weight"]) == (["a", "b"], "w")
    assert spec["split"]["test"] == {"column": "part", "value": "check"}
    assert spec["formula"]["guesses"] == {"rate": 0.4}
    constants = page.get_by_role("group", name="Fitted constants")
    expect(constants.locator("td:nth-child(2)")).to_have_text(["3", "0.5"])
    expect(page.locator(".scores")).to_contain_text("on 15 test rows")

    page.go_back()
    expect(get_field(page, "Initial guess of rate")).to_have_value("0.4")
    with page.expect_response(lambda response: response.status == 202) as response:
        get_button(page, "Train").click()
    assert response.value.json()["spec"] == spec


@pytest.mark.slow
def test_sigma_column_is_proposed_and_outlier_is_listed(page):
    skip_plots(page)
    x = np.linspace(0, 1, 60)
    y = 2 * x + np.random.default_rng(0).normal(0, 0.01, 60) + 5 * (np.arange(60) == 30)
    upload_file(page, pd.DataFrame({"x": x, "y": y, "y_sd": np.tile([0.01, 0.012], 30)}))
    expect(get_field(page, "Standard deviation of y")).to_have_value("y_sd")
    get_field(page, "Loss").select_option("cauchy")
    get_field(page, "Set the layers").check()
    get_button(page, "Remove").click()
    get_field(page, "Also look for a formula").uncheck()
    spec = submit_setup(page, max_steps=60)["spec"]
    assert (spec["task"]["inputs"], spec["training"]["loss"]) == (["x"], "cauchy")
    expect(
        page.get_by_role("group", name="Outliers").locator("[data-label=Row]").first
    ).to_have_text("31")


@pytest.mark.slow
def test_failed_run_offers_its_settings(open_page, api):
    formula = {"expressions": {"y": "k*log(-1 - a**2)"}}
    run = api.wait(
        api.submit(jobs.create_table(), jobs.TASK, formula=formula, seed=7, **jobs.SHORT)
    )
    page = open_page(api, f"runs/{run['id']}")
    expect(page.get_by_role("alert")).to_contain_text("“Initial guess”")
    page.get_by_role("link", name="Set up another run").click()
    expect(get_field(page, "y =")).to_have_value("k*log(-1 - a**2)")
    expect(get_field(page, "Width")).to_have_value("2")
    get_button(page, "Reset the form").click()
    expect(get_field(page, "Choose for me")).to_be_checked()


@pytest.mark.slow
def test_ode_roles_are_inferred_and_checked_before_queueing(page, api):
    skip_plots(page)
    subject, time = np.repeat([1, 2, 3], 8), np.tile(np.linspace(0, 4, 8), 3)
    table = pd.DataFrame({"subject": subject, "dose_mg": 2.0 * subject, "time_h": time})
    upload_file(page, table.assign(conc=table.dose_mg * np.exp(-0.5 * time)))
    expect(get_field(page, "Time")).to_have_value("time_h")
    get_field(page, "Series").select_option("")
    get_button(page, "Train").click()
    expect(page.get_by_role("alert")).to_contain_text("“Series”")
    assert api.json("GET", "/v1/runs")["data"] == []

    get_button(page, "Reset the form").click()
    open_section(page, "Known terms")
    get_field(page, "d(conc)/dt =").fill("-ke*conc")
    get_field(page, "Add a learned term to conc").uncheck()
    get_field(page, "Initial guess of ke").fill("0.3")
    get_field(page, "Lower bound of ke").fill("0")
    open_section(page, "Known initial values")
    get_field(page, "Initial conc").fill("dose_mg")
    task = submit_setup(page, max_steps=50)["spec"]["task"]
    roles = [task[name] for name in ("series", "states", "constants", "learned", "guesses")]
    assert roles == ["subject", ["conc"], ["dose_mg"], [], {"ke": 0.3}]
    assert (task["bounds"], task["initial"]) == ({"ke": [0, None]}, {"conc": "dose_mg"})
    expect(page.locator(".equation")).to_have_text("dconcdtime_h=−0.5⋅conc")
