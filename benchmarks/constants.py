"""The report on typed constants: coverage, NIST's certified values, and speed beside lmfit.

python -m benchmarks.constants coverage speed
python -m benchmarks.constants nist --data DIRECTORY
"""

import argparse
import time
import timeit
from itertools import product

import numpy as np
import pandas as pd

import kan_engine
from benchmarks.suites import run_suites
from benchmarks.typed_tables import compile_formula

LAWS = {
    "michaelis_menten": ("a*x/(k + x)", {"a": 7.4, "k": 1.3}, (0.1, 10), np.geomspace),
    "arrhenius": ("a*exp(-e/x)", {"a": 2e11, "e": 9000.0}, (290, 350), np.linspace),
    "decay": ("a*exp(-k*x) + b", {"a": 10.0, "k": 0.8, "b": 0.5}, (0, 6), np.linspace),
    "hill": (
        "b + a*x**n/(k**n + x**n)",
        {"b": 2.0, "a": 8.0, "n": 1.5, "k": 3.0},
        (0.1, 100),
        np.geomspace,
    ),
}
"""The formula, its true constants, and the range and spacing of x."""
RELATIVE_NOISE, CONSTANT_NOISE = 0.05, 0.02
"""As fractions of the value, and of the range of the values."""
CONFIDENCE = 0.9

NIST = {
    "misra1a": (
        "b1*(1 - exp(-b2*x))",
        [(500, 2.3894212918e2, 2.7070075241), (1e-4, 5.5015643181e-4, 7.2668688436e-6)],
    ),
    "eckerle4": (
        "b1/b2*exp(-0.5*((x - b3)/b2)**2)",
        [
            (1, 1.5543827178, 1.5408051163e-2),
            (10, 4.0888321754, 4.6803020753e-2),
            (500, 4.5154121844e2, 4.6800518816e-2),
        ],
    ),
    "thurber": (
        "(b1 + b2*x + b3*x**2 + b4*x**3)/(1 + b5*x + b6*x**2 + b7*x**3)",
        [
            (1000, 1.2881396800e3, 4.6647963344),
            (1000, 1.4910792535e3, 3.9571156086e1),
            (400, 5.8323836877e2, 2.8698696102e1),
            (40, 7.5416644291e1, 5.5675370270),
            (0.7, 9.6629502864e-1, 3.1333340687e-2),
            (0.3, 3.9797285797e-1, 1.4984928198e-2),
            (0.03, 4.9727297349e-2, 6.5842344623e-3),
        ],
    ),
    "enso": (
        "b1 + b2*cos(2*pi*x/12) + b3*sin(2*pi*x/12) + b5*cos(2*pi*x/b4) + b6*sin(2*pi*x/b4)"
        " + b8*cos(2*pi*x/b7) + b9*sin(2*pi*x/b7)",
        [
            (11, 1.0510749193e1, 1.7488832467e-1),
            (3, 3.0762128085, 2.4310052139e-1),
            (0.5, 5.3280138227e-1, 2.4354686618e-1),
            (40, 4.4311088700e1, 9.4408025976e-1),
            (-0.7, -1.6231428586, 2.8078369611e-1),
            (-1.3, 5.2554493756e-1, 4.8073701119e-1),
            (25, 2.6887614440e1, 4.1612939130e-1),
            (-0.3, 2.1232288488e-1, 5.1460022911e-1),
            (1.4, 1.4966870418, 2.5434468893e-1),
        ],
    ),
}
"""NIST StRD: for each of b1, b2, ..., its first start, certified value and standard error."""


def generate_table(law, row_count, noise, rng):
    formula, truth, (low, high), spacing = LAWS[law]
    frame = pd.DataFrame({"x": spacing(low, high, row_count), "z": 0.0})
    exact = compile_formula(formula, truth)(truth.values(), frame)
    stds = RELATIVE_NOISE * exact if noise == "relative" else CONSTANT_NOISE * np.ptp(exact)
    return pd.DataFrame({"x": frame["x"], "y": rng.normal(exact, stds)})


def build_spec(formula, guesses=None, is_ordinary=False):
    """`is_ordinary` asks for ordinary least squares, and otherwise the defaults apply."""
    return {
        "task": {
            "kind": "regression",
            "targets": ["y"],
            "noise": "constant" if is_ordinary else "auto",
        },
        "training": {"loss": "squared" if is_ordinary else "auto"},
        "formula": {"expressions": {"y": formula}, "guesses": guesses or {}},
    }


def is_covered(estimate, value):
    """A constant without an interval counts as missed."""
    lower = -np.inf if estimate.lower is None else estimate.lower
    upper = np.inf if estimate.upper is None else estimate.upper
    return estimate.interval_method is not None and lower <= value <= upper


def run_coverage(arguments):
    print(f"Coverage of {CONFIDENCE:.0%} intervals over {arguments.count} datasets, by constant")
    for law, row_count, noise in product(arguments.laws, arguments.rows, ("constant", "relative")):
        formula, truth, *_ = LAWS[law]
        rng, hits = np.random.default_rng(arguments.seed), []
        for _ in range(arguments.count):
            frame = generate_table(law, row_count, noise, rng)
            card = kan_engine.fit(
                frame, build_spec(formula) | {"confidence": CONFIDENCE}
            ).model.card
            hits.append([is_covered(card.formula.constants[name], truth[name]) for name in truth])
        rates = ", ".join(
            f"{n} {rate:.1%}" for n, rate in zip(truth, np.mean(hits, 0), strict=True)
        )
        print(f"  {law}, {row_count} rows, {noise} noise: {rates}", flush=True)


def run_nist(arguments):
    print("The fewest digits that agree with NIST's certified values")
    for (name, (formula, rows)), has_guesses in product(NIST.items(), (True, False)):
        frame = pd.read_csv(arguments.data / "tables" / f"nist_{name}.csv")
        names, (starts, *certified) = [f"b{k + 1}" for k in range(len(rows))], np.array(rows).T
        guesses = dict(zip(names, starts, strict=True)) if has_guesses else None
        card = kan_engine.fit(frame, build_spec(formula, guesses, is_ordinary=True)).model.card
        fitted = [card.formula.constants[each] for each in names]
        actual = np.array([(each.value, each.standard_error) for each in fitted], dtype=float).T
        value_digits, error_digits = -np.log10(np.abs(actual / certified - 1).max(axis=1))
        print(
            f"  {name}, {'first start' if has_guesses else 'no guesses'}: values "
            f"{value_digits:.1f}, standard errors {error_digits:.1f}, "
            f"RMSE {card.metrics.train.rmse:.5g}"
        )


def measure_milliseconds(call, repeat=5):
    return 1e3 * min(timeit.repeat(call, timer=time.process_time, number=1, repeat=repeat))


def time_fits(law, row_count, rng):
    """Return the milliseconds of lmfit's fit, that with its intervals, and Kansmith's two fits."""
    import lmfit
    import sympy

    formula, truth, *_ = LAWS[law]
    frame = generate_table(law, row_count, "constant", rng)
    guesses = {name: 1.3 * value for name, value in truth.items()}
    peer = lmfit.Model(sympy.lambdify(sympy.symbols(["x", *truth]), formula, "numpy"))
    x, y = frame["x"].to_numpy(), frame["y"].to_numpy()
    return (
        measure_milliseconds(lambda: peer.fit(y, x=x, **guesses)),
        measure_milliseconds(lambda: peer.fit(y, x=x, **guesses).conf_interval(sigmas=[0.95]), 1),
        measure_milliseconds(lambda: kan_engine.fit(frame, build_spec(formula, guesses, True))),
        measure_milliseconds(lambda: kan_engine.fit(frame, build_spec(formula)), 2),
    )


def run_speed(arguments):
    print("CPU ms: lmfit, lmfit with conf_interval, Kansmith with the same request, with defaults")
    for law, row_count in product(("michaelis_menten", "decay", "hill"), (30, 10_000)):
        times = time_fits(law, row_count, np.random.default_rng(arguments.seed))
        print(
            f"  {law}, {row_count} rows: {', '.join(f'{each:.1f}' for each in times)}. Ratios "
            f"{times[2] / times[0]:.2f} without lmfit's intervals, {times[2] / times[1]:.2f} with",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="datasets for each coverage")
    parser.add_argument("--laws", nargs="+", choices=LAWS, default=[*LAWS])
    parser.add_argument("--rows", nargs="+", type=int, default=[10, 30])
    run_suites(parser, {"coverage": run_coverage, "speed": run_speed}, {"nist": run_nist})


if __name__ == "__main__":
    main()
