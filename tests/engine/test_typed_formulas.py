"""Formulas that a user types for a table: their constants, errors and diagnostics."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import kan_engine
from benchmarks import typed_tables
from kan_engine import InputError
from kan_engine.optim.progress import Progress

MICHAELIS_MENTEN = "Vmax*`S (uM)`/(Km + `S (uM)`)"


def fit_typed(frame, expression, task=None, formula=None, progress=None, **settings):
    expressions = expression if isinstance(expression, dict) else {"y": expression}
    spec = {
        "task": {"kind": "regression", "targets": list(expressions), **(task or {})},
        "formula": {"expressions": expressions, **(formula or {})},
        **settings,
    }
    return kan_engine.fit(frame, spec, progress=progress)


def get_values(card):
    return {name: estimate.value for name, estimate in card.formula.constants.items()}


def get_errors(card):
    return {name: estimate.standard_error for name, estimate in card.formula.constants.items()}


def find_notices(card, *names):
    return [notice for notice in card.notices if all(repr(name) in notice for name in names)]


def sample_noise(count, std, seed=0):
    return np.random.default_rng(seed).normal(0, std, count)


def create_table(x, y, noise_std=0.0):
    return pd.DataFrame({"x": x, "y": y + sample_noise(len(x), noise_std)})


def create_assay():
    substrate = np.repeat(np.geomspace(0.5, 200, 10), 3)
    rate = 120 * substrate / (12 + substrate) + sample_noise(30, 1.5)
    return pd.DataFrame({"S (uM)": substrate, "y": rate})


def fit_assay_with_scipy(frame, **options):
    values, covariance = curve_fit(
        lambda s, top, half: top * s / (half + s),
        frame["S (uM)"],
        frame["y"],
        [120, 12],
        ftol=1e-14,
        xtol=1e-14,
        **options,
    )
    return values, np.sqrt(np.diag(covariance))


def test_typed_formula_is_the_model_and_fits_all_rows():
    fitted = fit_typed(create_assay(), MICHAELIS_MENTEN)
    assert fitted.model is fitted.formula_model
    assert fitted.network_model is None
    model = kan_engine.load_model(fitted.model.to_bytes())
    metrics = model.card.metrics
    assert (metrics.train.rows, metrics.held_out, metrics.stop_reason) == (30, None, "converged")
    assert model.card.notices == ()
    predicted = model.predict({"S (uM)": np.array([0.0, 1000.0])}).columns["y"]
    assert predicted == pytest.approx([0, 118.6], rel=0.02)


@pytest.mark.parametrize(
    ("split", "source"), [({"validation": 0.2}, "validation"), ({"test": 0.2}, "test")]
)
def test_requested_split_holds_rows_out(split, source):
    metrics = fit_typed(create_assay(), MICHAELIS_MENTEN, split=split).model.card.metrics
    assert (metrics.train.rows, metrics.held_out.rows, metrics.held_out_from) == (24, 6, source)


def test_requested_network_is_trained_but_not_recommended():
    network = {"layers": [{"kind": "add"}]}
    fitted = fit_typed(create_assay(), "k*`S (uM)`", network=network, training={"max_steps": 20})
    assert fitted.network_model.card.network is not None
    assert fitted.model is fitted.formula_model


@pytest.mark.parametrize("name", typed_tables.FAMILIES)
def test_constants_are_found_across_decades_without_guesses(name):
    rng = np.random.default_rng([0, *name.encode()])
    problem = typed_tables.generate_problem(typed_tables.FAMILIES[name], rng)
    card = typed_tables.fit_problem(problem, has_known_noise=True)
    actual, expected = typed_tables.compute_chi_squares(problem, card.formula.constants)
    assert actual <= expected * (1 + 1e-6)


def test_planck_law_in_si_units():
    x = np.linspace(3e10, 6e11, 50)
    frame = create_table(x, 1.4745e-50 * x**3 / np.expm1(1.655e-11 * x))
    card = fit_typed(frame, "a*x**3/(exp(b*x) - 1)").model.card
    assert get_values(card) == pytest.approx({"a": 1.4745e-50, "b": 1.655e-11}, rel=1e-9, abs=0)
    assert card.notices == ()


def test_equivalent_solutions_resolve_to_positive_constants_and_no_alias():
    x = np.linspace(0, 20, 60)
    frame = create_table(x, 2 * np.sin(2.1 * x - 1), 0.05)
    for seed in range(3):
        card = fit_typed(frame, "a*sin(w*x + p)", seed=seed).model.card
        assert get_values(card) == pytest.approx({"a": 2, "w": 2.1, "p": -1}, abs=0.05)


def test_many_peaks_are_found_from_their_guessed_positions():
    x, positions = np.linspace(0, 20, 150), [2, 6, 10, 14, 18]
    frame = create_table(x, sum(np.exp(-((x - c) ** 2)) for c in positions), 0.01)
    expression = " + ".join(f"a{c}*exp(-((x - c{c})/w{c})**2)" for c in positions)
    guesses = {f"c{c}": c + 0.3 for c in positions}
    values = get_values(fit_typed(frame, expression, formula={"guesses": guesses}).model.card)
    for c in positions:
        assert [values[f"{name}{c}"] for name in "acw"] == pytest.approx([1, c, 1], abs=0.03)


def test_guesses_select_among_equivalent_solutions():
    x = np.geomspace(0.02, 30, 40)
    frame = create_table(x, 3 * np.exp(-2 * x) + np.exp(-0.1 * x))
    for guesses in ({"k": 1, "q": 0.2}, {"k": 0.2, "q": 1}):
        card = fit_typed(
            frame, "a*exp(-k*x) + b*exp(-q*x)", formula={"guesses": guesses}
        ).model.card
        assert get_values(card)["k"] == pytest.approx(2 if guesses["k"] == 1 else 0.1)


@pytest.mark.parametrize("source", ["constant", "sigma", "weight"])
def test_constants_and_standard_errors_match_scipy(source):
    frame, sigma = create_assay(), np.tile([1.0, 2.0, 3.0], 10)
    task, columns = {
        "constant": ({"noise": "constant"}, {}),
        "sigma": ({"sigma": {"y": "sd"}}, {"sd": sigma}),
        "weight": ({"weight": "w"}, {"w": sigma**-2}),
    }[source]
    card = fit_typed(
        frame.assign(**columns), MICHAELIS_MENTEN, task, training={"loss": "squared"}
    ).model.card
    values, errors = fit_assay_with_scipy(frame, sigma=sigma if columns else None)
    assert [*get_values(card).values()] == pytest.approx(values, rel=1e-6)
    assert [*get_errors(card).values()] == pytest.approx(errors, rel=1e-5)


def test_proportional_noise_gives_the_precision_of_a_log_fit():
    x = np.repeat(np.linspace(290, 380, 10), 3)
    y = 2e11 * np.exp(-75_000 / (8.314 * x)) * (1 + sample_noise(30, 0.04))
    card = fit_typed(create_table(x, y), "A*exp(-Ea/(8.314*x))").model.card
    (slope, _), covariance = np.polyfit(-1 / (8.314 * x), np.log(y), 1, cov=True)
    log_fit_error = np.sqrt(covariance[0, 0])
    assert card.likelihoods["y"].noise == "relative"
    assert get_values(card)["Ea"] == pytest.approx(slope, abs=0.5 * log_fit_error)
    assert get_errors(card)["Ea"] == pytest.approx(log_fit_error, rel=0.2)


def test_mistyped_rows_are_down_weighted_and_listed():
    frame = create_assay()
    frame.loc[10, "y"] *= 10
    frame.loc[25, "y"] /= 10
    card = fit_typed(frame, MICHAELIS_MENTEN).model.card
    values, errors = fit_assay_with_scipy(frame.drop([10, 25]))
    assert [*get_values(card).values()] == pytest.approx(values, rel=0.01)
    assert [*get_errors(card).values()] == pytest.approx(errors, rel=0.3)
    assert sorted(outlier.row for outlier in card.likelihoods["y"].outliers) == [11, 26]
    assert len(card.notices) == 1
    squared = fit_typed(frame, MICHAELIS_MENTEN, training={"loss": "squared"}).model.card
    assert squared.likelihoods["y"].outliers == ()


def test_adjacent_mistyped_rows_are_down_weighted():
    x = np.linspace(0, 5, 60)
    frame = create_table(x, 4 * np.exp(-x) + 1, 0.02)
    frame.loc[[20, 21], "y"] *= 10
    card = fit_typed(frame, "a*exp(-k*x) + b").model.card
    assert get_values(card) == pytest.approx({"a": 4, "k": 1, "b": 1}, rel=0.02)
    assert sorted(outlier.row for outlier in card.likelihoods["y"].outliers) == [21, 22]


def test_peak_does_not_absorb_an_outlier():
    family, rng = typed_tables.FAMILIES["two_gaussians"], np.random.default_rng([7351, 36])
    problem = typed_tables.generate_problem(family, rng, has_outliers=True)
    card = typed_tables.fit_problem(problem, has_known_noise=False)
    listed_rows = [outlier.row - 1 for outlier in card.likelihoods["y"].outliers]
    assert listed_rows == np.flatnonzero(~problem.is_inlier).tolist()


def test_narrow_peak_is_fitted_and_displayed_with_enough_digits():
    x = np.linspace(851, 853, 150)
    frame = create_table(x, 60 + 1400 / (1 + ((x - 852.11) / 0.04) ** 2), 5)
    card = fit_typed(frame, "b + a/(1 + ((x - c)/w)**2)").model.card
    displayed = eval(card.formula.display["y"], {"x": x})
    assert np.sqrt(np.mean((displayed - frame["y"]) ** 2)) < 1.02 * card.metrics.train.rmse < 5.5
    assert card.likelihoods["y"].outliers == ()


def test_equal_bounds_fix_a_constant():
    frame = create_assay()
    card = fit_typed(
        frame, MICHAELIS_MENTEN, {"noise": "constant"}, {"bounds": {"Km": [10, 10]}}
    ).model.card
    basis = frame["S (uM)"] / (10 + frame["S (uM)"])
    expected = basis @ frame["y"] / (basis @ basis)
    assert get_values(card) == pytest.approx({"Vmax": expected, "Km": 10})
    assert get_errors(card)["Km"] is None


@pytest.mark.parametrize(("name", "bounds"), [("Vmax", [0, 110]), ("Km", [15, None])])
def test_active_bound_matches_scipy_and_is_named(name, bounds):
    frame = create_assay()
    card = fit_typed(
        frame,
        MICHAELIS_MENTEN,
        {"noise": "constant"},
        {"bounds": {name: bounds}},
        training={"loss": "squared"},
    ).model.card
    limits = ([0, 0], [110, np.inf]) if name == "Vmax" else ([0, 15], np.inf)
    expected = curve_fit(
        lambda s, top, half: top * s / (half + s), *frame.to_numpy().T, [100, 20], bounds=limits
    )[0]
    assert [*get_values(card).values()] == pytest.approx(expected, rel=1e-4)
    assert get_errors(card)[name] is None
    assert find_notices(card, name)


def test_formula_without_free_constants_is_scored():
    x = np.linspace(1, 2, 10)
    fitted = fit_typed(create_table(x, 2 * x + 1), "k*x + 1", formula={"bounds": {"k": [2, 2]}})
    assert fitted.model.card.metrics.train.rmse == 0


def test_confounded_constants_are_named():
    x = np.linspace(0, 5, 30)
    card = fit_typed(create_table(x, 6 * np.exp(-x) + 1, 0.02), "a*b*exp(-k*x) + c").model.card
    (notice,) = card.notices
    assert [repr(name) in notice for name in "abkc"] == [True, True, False, False]
    assert [error is None for error in get_errors(card).values()] == [True, True, False, False]


def test_constants_outside_the_measured_range_are_named():
    x = np.linspace(0.01, 0.1, 20)
    card = fit_typed(create_table(x, 120 * x / (50 + x), 0.005), "Vmax*x/(Km + x)").model.card
    assert find_notices(card, "Vmax", "Km")


def test_wrong_formula_has_a_notice():
    x = np.linspace(0, 5, 30)
    card = fit_typed(create_table(x, np.exp(x / 2), 0.02), "a*x + b").model.card
    assert find_notices(card, "y")
    assert card.likelihoods["y"].outliers == ()


def test_short_misspelt_column_has_a_notice():
    card = fit_typed(create_assay(), "Vmax*`S (uM)`/(Km + s)").model.card
    assert find_notices(card, "s", "S (uM)")
    assert find_notices(card, "Km", "s")


def test_unread_input_has_a_notice_that_lists_the_constants():
    frame = create_assay().assign(inhibitor=sample_noise(30, 1, seed=1))
    card = fit_typed(frame, "Vmax*`S (uM)`/(I + `S (uM)`)").model.card
    assert find_notices(card, "inhibitor", "I")


@pytest.mark.parametrize(
    ("expression", "formula", "code"),
    [
        ("k", {"expressions": {"temperature": "k"}}, "invalid_formula"),
        ("Vmax*S/(Km + S)", {}, "invalid_formula"),
        ("k*`S (uM)`*temperatur", {}, "invalid_formula"),
        ("k*y", {}, "invalid_formula"),
        ("k*temperature", {"guesses": {"q": 1}}, "invalid_formula"),
        ("k*temperature", {"bounds": {"q": [0, 1]}}, "invalid_formula"),
        ("k*temperature", {"bounds": {"k": [0, 1]}, "guesses": {"k": 2}}, "invalid_formula"),
        ("temperature.real", {}, "invalid_expression"),
        ("k*log(-temperature)", {}, "formula_undefined"),
        ("log(-temperature)", {}, "formula_undefined"),
        ("k*temperature + exp(q*zero)", {}, "no_usable_model"),
    ],
)
def test_unusable_formula_is_rejected(expression, formula, code):
    frame = create_assay().assign(temperature=np.linspace(290, 310, 30), zero=0.0)
    with pytest.raises(InputError) as error:
        fit_typed(frame, expression, {"inputs": ["S (uM)", "temperature", "zero"]}, formula)
    assert error.value.code == code


def test_undefined_held_out_score_fails():
    x = np.linspace(0, 10, 30)
    frame = create_table(x, np.sqrt(np.abs(8.5 - x)))
    with pytest.raises(InputError) as error:
        fit_typed(frame, "sqrt(c - x)", {"inputs": ["x"]}, split={"time": "x"})
    assert error.value.code == "no_usable_model"


def test_log10_is_evaluated_and_its_template_can_be_typed_again():
    x = np.geomspace(1e-3, 1e3, 20)
    frame = create_table(x, 7 - 2 * np.log10(x))
    card = fit_typed(frame, "a + b*log10(x)").model.card
    assert get_values(card) == pytest.approx({"a": 7, "b": -2})
    assert get_values(fit_typed(frame, card.formula.templates).model.card) == get_values(card)


def test_targets_share_constants_and_skip_blank_cells():
    x = np.linspace(0, 8, 30)
    frame = pd.DataFrame(
        {
            "x": x,
            "reactant": 5e-6 * np.exp(-0.4 * x) + sample_noise(30, 2e-8),
            "signal": 3e4 * (1 - np.exp(-0.4 * x)) + sample_noise(30, 3e3, seed=1),
        }
    )
    frame.loc[3, "x"] = frame.loc[5, "reactant"] = np.nan
    expressions = {"reactant": "a*exp(-k*x)", "signal": "b*(1 - exp(-k*x))"}
    card = fit_typed(frame, expressions).model.card
    assert get_values(card) == pytest.approx({"a": 5e-6, "k": 0.4, "b": 3e4}, rel=0.05)
    # The precise target decides the shared constant.
    assert get_errors(card)["k"] < 0.002
    assert card.metrics.train.rows == 29


def test_untyped_target_is_searched_for():
    x = np.linspace(1, 5, 40)
    frame = pd.DataFrame({"x": x, "y": 3e-9 * np.exp(-0.7 * x), "z": 2 * x})
    fitted = fit_typed(frame, "a*exp(-k*x)", {"targets": ["y", "z"]}, training={"max_steps": 20})
    card = fitted.formula_model.card
    assert get_values(card)["k"] == pytest.approx(0.7)
    assert card.formula.expressions["z"] == "2*x"


def test_intervals_cover_new_rows_without_a_split():
    x = np.linspace(0, 5, 200)
    model = fit_typed(create_table(x, 4 * np.exp(-x), 0.1), "a*exp(-k*x)").model
    columns = model.predict({"x": x}, interval=0.9).columns
    new_values = 4 * np.exp(-x) + sample_noise(200, 0.1, seed=1)
    is_covered = (columns["y_lower"] < new_values) & (new_values < columns["y_upper"])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.06)


def test_canceled_fit_is_not_reported_as_converged():
    progress = Progress(canceled=lambda: True)
    card = fit_typed(create_assay(), MICHAELIS_MENTEN, progress=progress).model.card
    assert card.metrics.stop_reason == "canceled"


@pytest.mark.parametrize("y", [[1.0, 3.0], [0.0] * 12, [5.0] * 12])
def test_degenerate_table_has_a_notice(y):
    frame = create_table(np.arange(1.0, len(y) + 1), np.array(y))
    card = fit_typed(frame, "a*exp(-k*x) + b").model.card
    assert card.metrics.train.rmse < 1e-6
    assert card.notices
