"""The command line's analyses of a model, and its options for doses, operators and PDEs."""

import io
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from kansmith.cli.parsing import parse_candidates, parse_network
from tests.support.client_data import make_decay, make_doses, make_integrals, make_subject

PDE_OPTIONS = shlex.split(
    "--domain x=0:2 --field u --equation 'diff(u, x, 2) = -u' "
    "--condition 'x=0: u = 0' --condition 'x=2: u = sin(2)'"
)


def test_layers_take_fields_and_input_shape():
    network = parse_network("conv:6:stride=2:pool=false:filter=lean,add", None, None, "8x8")
    convolution = {"kind": "conv", "width": 6, "stride": 2, "pool": False, "filter": "lean"}
    assert network == {"layers": [convolution, {"kind": "add"}], "input_shape": [8, 8]}


def test_equation_label_and_target_are_optional():
    assert parse_candidates(["a*x", "chain: A = -k*A; B=k*A", "y=a*`t: s`"]) == {
        "a*x": "a*x",
        "chain": {"A": "-k*A", "B": "k*A"},
        "y=a*`t: s`": {"y": "a*`t: s`"},
    }


def test_compare_ranks_equations_with_units(kansmith):
    make_decay().to_csv("decay.csv", index=False)
    options = "-t y --unit t=s --unit y=mM --equation a+b*t --equation 'decay: a*exp(-k*t)'"
    printed = kansmith("compare", "decay.csv", *shlex.split(options), "--confidence", 0.9).out
    ranking = re.findall(r"^ (\S+) .* (model_\w+)$", printed, re.M)
    assert [label for label, _ in ranking] == ["decay", "a+b*t"]
    assert re.search(r"(?s)90% interval.* k .* 1/s", kansmith("show", ranking[0][1]).out)


def test_scores_agree_with_residuals(kansmith, decay_model):
    make_decay().assign(y=lambda f: f.y + 1).to_csv("new.csv", index=False)
    scores = json.loads(kansmith("scores", decay_model.id, "new.csv", "--json").out)
    residuals = pd.read_csv(io.StringIO(kansmith("residuals", decay_model.id, "new.csv").out))
    assert scores["mae"] == pytest.approx(residuals["y_residual"].mean()) == pytest.approx(1, 0.01)
    assert kansmith("scores", decay_model.id).err.startswith("Warning: ")
    kansmith("residuals", decay_model.id, "new.csv", "-o", "new.csv", code=2)


def test_optimize_and_derivatives_print_values(kansmith, decay_model):
    optimum = kansmith("optimize", decay_model.id, "--minimize", "y", "--bound", "t=:2").out
    assert re.search(r"t +input, at a bound +2$", optimum, re.M)
    printed = kansmith("predict", decay_model.id, "t=0", "--derivatives").out
    assert float(printed.rpartition("d(y)/d(t) = ")[2]) == pytest.approx(-3.5, rel=0.02)


def test_fit_doses_and_simulate_from_history(kansmith):
    make_doses().to_csv("doses.csv", index=False)
    make_subject("z", 0.33)[:7].to_csv("subject.csv", index=False)
    task = "--time t --series subject --state C --known C=-ke*C --no-learned --per-series ke"
    events = "--event dose=C --event-factor C=1/V --alias dosed"
    assert "C += dose * (1/V)" in kansmith("fit", "doses.csv", *f"{task} {events}".split()).out
    options = "--history subject.csv --until 8 --step 2 --interval 0.9 --event time=8,amount=5"
    path = pd.read_csv(io.StringIO(kansmith("simulate", "dosed", *options.split()).out))
    assert (list(path), list(path["t"])) == (["t", "C", "C_lower", "C_upper"], [6, 8])
    assert path["C"][1] == pytest.approx(10 * np.exp(-0.33 * np.array([8, 4])).sum() + 5, 0.03)


def test_sample_option_selects_operator(kansmith):
    make_integrals().to_csv("pairs.csv", index=False)
    options = "-t u --sample sample --coordinate x --function a"
    assert "operator of u" in kansmith("fit", "pairs.csv", *options.split()).out


def test_unconverged_solve_fails(kansmith):
    options = ("--tolerance", 1e-12, "--max-steps", 1)
    task = json.dumps({"kind": "pde", "domain": {"x": [0, 9]}, "tolerance": 0.1})
    result = kansmith("solve", task, *PDE_OPTIONS, *options, code=1)
    assert result.out.splitlines()[0].endswith("DID NOT CONVERGE")


def test_pde_comparison_needs_no_file(kansmith):
    options = ("--layers", "add:2,add", "--seeds", 1, "--max-steps", 2)
    assert "held-out residual" in kansmith("compare", *PDE_OPTIONS, *options).out
    kansmith("compare", "--target", "y", code=2)
