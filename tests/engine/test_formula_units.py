"""Units: their text, the constants' units, and the search among dimensionless groups."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pint
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine import InputError
from kan_engine.expressions.units import infer_units
from kan_engine.spec.parsing import parse_expression
from kan_engine.spec.units import format_unit, parse_unit
from tests.support.formulas import find_model, sample_noise


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m/s", "m/s"),
        ("kg/(m s^2)", "kg/(m*s**2)"),
        ("W m-2", "W/m**2"),
        ("W/m2/K", "W/(m**2*K)"),
        ("J/kg K", "J/(kg*K)"),
        ("µmol·L⁻¹", "µmol/L"),
        ("(m/s)**2", "m**2/s**2"),
        ("MPa*m^(1/2)", "MPa*m**0.5"),
        ("1/min", "1/min"),
        ("°C", "°C"),
        ("%", "%"),
        ("-", "1"),
        ("J/(N m)", "1"),
    ],
)
def test_unit_text_is_parsed(text, expected):
    assert format_unit(parse_unit(text)) == expected
    pint.Unit(expected)


@pytest.mark.parametrize(
    "text", ["9**9**9", "m**9**9", "m**99", "m/", "(m", "m)", "2 m", "furlongz", "a.b()"]
)
def test_invalid_unit_is_rejected(text):
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20.0)})
    with pytest.raises(ValueError):  # noqa: PT011
        parse_unit(text)
    with pytest.raises(InputError):
        find_model(frame, units={"x": text})


@given(st.text("ms kgK°Cµ%()*/^.-12²", max_size=12))
def test_parsed_unit_survives_formatting(text):
    try:
        formatted = format_unit(parse_unit(text))
    except ValueError:
        return
    assert format_unit(parse_unit(formatted)) == formatted


@pytest.mark.parametrize(
    ("text", "expected", "is_consistent"),
    [
        ("V*S/(K + S)", {"V": "mM/s", "K": "mM"}, True),
        ("a*exp(-k*t) + b*S**n", {"a": "mM/s", "k": "1/s", "b": "1/(s*mM)", "n": "1"}, True),
        ("a*(t - 2000)*log(S)", {"a": "mM/s**2"}, True),
        ("a*b*S + c*unknown", {}, True),
        ("a*(S + t)", {"a": "1/s"}, False),
        ("a*sin(t)", {"a": "mM/s"}, False),
    ],
)
def test_constant_units_are_inferred(text, expected, is_consistent):
    expression = parse_expression(text, ["S", "t", "unknown"], {"n": 2.0})
    units = {"S": parse_unit("mM"), "t": parse_unit("s"), "v": parse_unit("mM/s")}
    inferred = infer_units({"v": expression}, units, units)
    assert {name: parse_unit(unit) for name, unit in inferred.constants.items()} == {
        name: parse_unit(unit) for name, unit in expected.items()
    }
    assert (not inferred.inconsistent) == is_consistent


def test_constant_with_unit_is_not_snapped():
    time = np.linspace(1, 5, 40)
    frame = pd.DataFrame({"t (s)": time, "run (final)": time % 0.7, "d [m]": 2 * time**2})
    card = find_model(frame, "d [m]").card
    assert card.formula.templates == {"d [m]": "c1*t_s**2"}
    assert card.formula.constants["c1"].unit == "m/s**2"
    assert card.formula.units == {"t (s)": "s", "d [m]": "m"}
    assert sum("'run (final)'" in notice for notice in card.notices) == 1


@pytest.mark.slow
def test_dimensionless_groups_resolve_constant_column():
    """The density barely varies, so only its unit can give its exponent."""
    rng, units = np.random.default_rng(0), {"u": "m/s", "d": "m", "mu": "Pa s", "rho": "kg/m^3"}
    u, d, mu = np.exp(rng.uniform([[-3], [-7], [-7]], [[0], [-4], [-3]], (3, 80)))
    frame = pd.DataFrame({"u": u, "d": d, "mu": mu, "rho": rng.uniform(995, 1000, 80)})
    law = "mu*u*d*(9.4 + 1.4*(rho*u*d/mu)**0.69)"
    frame["y"] = frame.eval(law) * (1 + sample_noise(80, 0.01))
    model = find_model(frame, units=units | {"y": "N"})
    assert {constant.unit for constant in model.card.formula.constants.values()} == {"1"}
    air = frame.assign(rho=1.2)
    np.testing.assert_allclose(model.predict(air).columns["y"], air.eval(law), rtol=0.05)


def test_pint_is_imported_only_for_units():
    code = (
        "import sys; from kan_engine.spec.tables import RegressionTask;"
        "RegressionTask(targets=['y']).resolve_units(['x', 'y']); assert 'pint' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
