"""Lists, deletion, sessions, recovery from failures, and the script's pure functions."""

import re

import pytest
from playwright.sync_api import expect

from kan_engine.expressions.printing import format_latex_name, to_latex
from kan_engine.spec.expression import PRIMITIVES, Call, Variable
from kan_engine.spec.formula import FormulaText
from tests.support import jobs
from tests.support.browser import (
    PHONE_VIEWPORT,
    SCRIPT_NAME,
    assert_fits_viewport,
    expect_plots,
    get_button,
    get_field,
    skip_plots,
    submit_setup,
    upload_file,
)


@pytest.fixture(scope="module")
def script_page(browser, server):
    """One page for all tests that only call the script's functions."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        yield page


def call_script(page, module, function, inputs):
    """Call an exported function of the dashboard with each list of arguments in `inputs`."""
    script = """async ([module, name, inputs]) => {
        const exports = await import(`./assets/${module}`);
        return inputs.map((parameters) => exports[name](...parameters));
    }"""
    return page.evaluate(script, [module, function, inputs])


@pytest.mark.slow
def test_active_runs_update_and_cancel_on_phone(page, api):
    dataset = api.upload(jobs.create_table().rename(columns={"a": "a\u2028b"}))
    running = api.submit(dataset, jobs.TASK, name="watched", **jobs.ENDLESS)
    try:
        api.submit(dataset, jobs.TASK, name="waiting", **jobs.QUICK)
        page.set_viewport_size(PHONE_VIEWPORT)
        page.goto(f"/#/runs/{running['id']}")
        line = page.locator(".chart path.series").first
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))

        page.get_by_role("link", name="Runs", exact=True).click()
        get_field(page, "Status").select_option("queued")
        expect(page.locator("tbody a")).to_have_text(["waiting"])
        assert_fits_viewport(page, page.get_by_role("group", name="runs"))
        get_button(page, "Cancel").click()
        expect(page.get_by_text("No runs match")).to_be_visible()
        page.go_back()
        get_button(page, "Cancel run").click()
        expect(page.get_by_text("Canceled after")).to_be_visible()
        assert [run["status"] for run in api.json("GET", "/v1/runs")["data"]] == ["canceled"] * 2
    finally:
        api.post(f"/v1/runs/{running['id']}/cancel")


@pytest.mark.slow
def test_comparison_fits_phone_and_its_runs_are_distinguishable(page, api):
    upload_file(page, jobs.create_table())
    get_field(page, "Compare architectures").check()
    get_field(page, "Widths").fill("2")
    get_field(page, "Seeds").fill("2")
    page.set_viewport_size(PHONE_VIEWPORT)
    skip_plots(page)
    submit_setup(page, max_steps=2)
    expect(page.get_by_text("8 of 8 runs succeeded")).to_be_visible()
    page.unroute("**/plots/*")
    page.reload()
    expect_plots(page, 1)
    assert_fits_viewport(page, page.get_by_role("group", name="Results"))
    skip_plots(page)
    page.get_by_role("link", name="Best of 2 seeds").first.click()
    expect(page.locator(".details")).to_contain_text(re.compile(r"AddKAN, width 2.*Seed [01]"))

    for name in ("Runs", "Models"):
        page.get_by_role("link", name=name, exact=True).click()
        rows = page.get_by_role("group", name=name.lower(), exact=True).locator("tbody tr")
        expect(rows).to_have_count(8)
        architectures = rows.locator("small").all_text_contents()
        seeds = rows.locator("[data-label=Seed]").all_text_contents()
        assert len(set(zip(architectures, seeds, strict=True))) == 8


@pytest.mark.slow
def test_back_keeps_search_and_page(page, api):
    for index in range(27):
        api.upload(b"x,y\n1,2\n", name=f"batch {index}" if index else "other")
    page.goto("/#/datasets")
    get_field(page, "Search").fill("BATCH")
    page.wait_for_url("**search=BATCH")
    get_button(page, "Older").click()
    expect(page.locator("tbody a")).to_have_text(["batch 1"])
    page.get_by_role("link", name="batch 1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("batch 1")
    page.go_back()
    expect(page.locator("tbody a")).to_have_text(["batch 1"])
    expect(get_field(page, "Search")).to_have_value("BATCH")


@pytest.mark.slow
def test_resources_are_deleted_after_confirmation(page, api):
    skip_plots(page)
    run = api.train(jobs.create_table(), jobs.TASK, **jobs.QUICK)
    ids = {"dataset": run["dataset_id"], "run": run["id"], "model": run["model_id"]}
    for noun, id in ids.items():
        page.goto(f"/#/{noun}s/{id}")
        get_button(page, "Delete").click()
        page.keyboard.press("Enter")  # The focus starts on Cancel.
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert api.get(f"/v1/{noun}s/{id}").status_code == 200
        get_button(page, "Delete").click()
        get_button(page, f"Delete {noun}").click()
        expect(page.get_by_text(f"No {noun}s yet")).to_be_visible()


@pytest.mark.slow
def test_pages_and_lists_recover_after_network_failure(page, api):
    page.goto("/#/runs/run_none")
    expect(page.get_by_role("alert")).to_contain_text("'run_none'")
    page.clock.install()
    for name in ("Datasets", "Runs"):  # A list fails by itself, and the page around one too.
        page.context.set_offline(True)
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        page.context.set_offline(False)
        page.clock.fast_forward(3000)
        expect(page.get_by_text(f"No {name.lower()} yet")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_throttled_upload_is_retried_after_retry_after(page, api):
    page.clock.install()
    problem = {"code": "server_busy", "detail": "Busy."}
    throttle = {"status": 429, "headers": {"Retry-After": "30"}, "json": problem}
    page.route("**/v1/datasets?name=*", lambda route: route.fulfill(**throttle), times=1)
    with page.expect_event("requestfinished", lambda request: request.method == "POST"):
        upload_file(page, "x,y\n1,2\n")
    page.clock.fast_forward(20_000)
    assert api.json("GET", "/v1/datasets")["data"] == []
    page.clock.fast_forward(20_000)
    page.clock.fast_forward(20_000)
    expect(page.get_by_role("heading", level=1)).to_have_text("table.csv")


def test_sign_out_clears_every_tab_and_revokes_key(page, api):
    assert "ticket" not in page.url
    other_tab = page.context.new_page()
    other_tab.goto(f"/#/datasets/{api.upload(jobs.create_table(), name='secret.csv')['id']}")
    expect(other_tab).to_have_title(re.compile("secret"))
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        get_button(page, "Sign out").click()
    expect(other_tab).to_have_title(re.compile("Sign in"))
    assert "secret" not in other_tab.content()
    other_tab.close()
    browser_key = api.json("GET", "/v1/keys")["data"][0]
    assert (browser_key["name"], bool(browser_key["revoked_at"])) == ("dashboard", True)

    page.goto("/#ticket=used")
    expect(page.get_by_role("alert")).to_have_count(1)
    get_field(page, "API key").fill("wrong")
    get_button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_have_count(2)
    get_field(page, "API key").fill(api.key)
    get_button(page, "Sign in").click()
    expect(page.get_by_text("No runs yet")).to_be_visible()

    api.delete(f"/v1/keys/{api.json('GET', '/v1/keys')['data'][-1]['id']}")
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("alert")).to_contain_text("Sign in again")


@pytest.mark.slow
def test_messages_use_form_labels_and_keep_user_text(script_page):
    user_text = """The parent's 'sheet=2 "grid"' is "odd"."""
    expected = {
        'Raise "max_seconds" to go on.': "Raise “Max seconds” to go on.",
        "Give sheet= for another sheet.": "Set “Sheet” for another sheet.",
        "Give skip_rows and header=false.": "Set “Rows above” and “Header: None”.",
        "Read it with types=a b:category.": "Read it with “Column types: a b as category”.",
        user_text: user_text,
    }
    inputs = [[message] for message in expected]
    relabeled = call_script(script_page, "messages.js", "relabelMessage", inputs)
    assert relabeled == list(expected.values())


@pytest.mark.parametrize(
    ("data", "expected_roles"),
    [
        pytest.param(
            {"rig": [1] * 4 + [2] * 4, "clock": [0, 1, 2, 3] * 2, "x": [5, 3, 4, 1, 8, 2, 9, 7]},
            {"time": "clock", "series": "rig", "states": ["x"]},
            id="unnamed-time-and-series",
        ),
        pytest.param(
            {"y": [3, 1, 2, 5], "u": [0, 1, 0, 1], "Year": [2004, 2003, 2002, 2001]},
            {"time": "Year", "series": None, "states": ["y"], "controls": ["u"]},
            id="input-and-output",
        ),
        pytest.param(
            {"sample": [1, 2, 3, 4], "t": [0, 0.5, 1, 1.5], "T": [90, 60, 45, 37]},
            {"time": "t", "states": ["T"]},
            id="counter-and-temperature",
        ),
    ],
)
def test_ode_roles_are_inferred_from_rows(script_page, data, expected_roles):
    columns = [{"name": name, "type": "number"} for name in data]
    rows = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    (result,) = call_script(script_page, "setup/ode-defaults.js", "inferOdeTask", [[columns, rows]])
    assert {role: result["task"][role] for role in expected_roles} == expected_roles


def test_condition_position_is_parsed_whole_or_refused(script_page):
    expected = {
        "t = 0,x=-1.5e-3": {"t": 0, "x": -1.5e-3},
        "depth, m = 2": {"depth, m": 2},
        **dict.fromkeys(["", "x", "x = 1,5", "x = pi", "x = 0, x = 1", "x = 0 t = 1"]),
    }
    inputs = [[text] for text in expected]
    positions = call_script(script_page, "setup/pde-task.js", "parsePosition", inputs)
    assert positions == list(expected.values())


def test_rival_forms_and_category_constants_stay_text(script_page):
    rival = {"expression": "x**0.5", "display": f"{SCRIPT_NAME}**0.5", "probability": 0.31}
    measurement = {"inputs": {SCRIPT_NAME: 1.25}, "predictions": [0.71, 0.81], "separation": 3.4}
    measurement["is_extrapolation"] = True
    certainty = {"probability": 0.52, "rivals": [rival], "next_measurement": measurement}
    formula = FormulaText(
        expressions={"y": "x"},
        latex={"y": "x"},
        symbols={},
        display={"y": "x"},
        constants={"c1": {"value": 2, "lower": 1, "interval_method": "profile"}},
        certainty={"y": certainty},
        by_category=[{"column": "enzyme", "constants": {SCRIPT_NAME: "c1"}}],
    )
    script = """async (formula) => {
        const { renderCertainty } = await import("./assets/model/certainty.js");
        const { createConstantsCard } = await import("./assets/model/constants.js");
        return [...renderCertainty(formula), createConstantsCard({ formula })]
            .map((element) => element.textContent);
    }"""
    forms, constants = script_page.evaluate(script, formula.model_dump(mode="json"))
    assert f"x52%0.71{SCRIPT_NAME}**0.531%0.81Measure next at {SCRIPT_NAME} = 1.25" in forms
    assert f"c1enzyme = {SCRIPT_NAME}2–1 to ∞" in constants


def test_all_formula_printer_output_is_typeset(script_page):
    script = """async (sources) => {
        const { typesetLatex } = await import("./assets/typeset.js");
        const toTree = ({ children, localName, textContent }) =>
            children.length ? [localName, ...[...children].map(toTree)] : textContent;
        return sources.map((latex) => typesetLatex(latex).map(toTree));
    }"""
    x = Variable("x")
    names = [SCRIPT_NAME, r"a\b{c}", "50% of $x_1^2$ & ~#", "}}", "面积 (m²)", r"\text{"]
    trees = script_page.evaluate(script, [format_latex_name(name) for name in names])
    assert trees == [[["math", name]] for name in names]
    (terms,) = script_page.evaluate(script, [to_latex(Variable("theta_1") ** 2 / x - 3e-7 * x)])
    square = ["msup", ["msub", "θ", ["mrow", "1"]], ["mrow", "2"]]
    assert terms == [
        ["math", ["mfrac", ["mrow", square], ["mrow", "x"]]],
        ["math", "−", "3", "⋅", ["msup", "10", ["mrow", "−", "7"]], "", "x"],
    ]
    calls = script_page.evaluate(script, [to_latex(Call(name, x)) for name in PRIMITIVES])
    special_forms = {"sqrt": [["msqrt", ["mrow", "x"]]], "abs": [["mrow", "|", "x", "|"]]}
    spellings = {"log": "ln", "asin": "arcsin", "acos": "arccos", "atan": "arctan"}
    for name, (call,) in zip(PRIMITIVES, calls, strict=True):
        default_form = [spellings.get(name, name), ["mrow", "(", "x", ")"]]
        assert call[1:] == special_forms.get(name, default_form)


@pytest.mark.slow
def test_api_reference_makes_no_external_request(anonymous_page):
    anonymous_page.goto("/docs")
    expect(anonymous_page.get_by_text("/v1/parameter-counts").first).to_be_visible()
