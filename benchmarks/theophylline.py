"""A one-compartment population model of the theophylline data in R's `datasets` package."""

import argparse
from pathlib import Path

import pandas as pd

import kan_engine

TASK = {
    "kind": "ode",
    "time": "time_h",
    "series": "subject",
    "states": ["conc_mg_l"],
    "hidden_states": ["gut"],
    "known": {"gut": "-ka*gut", "conc_mg_l": "ka*gut/V - ke*conc_mg_l"},
    "learned": [],
    "initial": {"gut": "dose_mg_kg", "conc_mg_l": 0},
    "per_series": ["ka", "ke", "V"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="CSV with subject, dose_mg_kg, time_h, conc_mg_l")
    card = kan_engine.fit(pd.read_csv(parser.parse_args().file), {"task": TASK}).model.card
    for name, report in card.dynamics.per_series.items():
        print(
            f"{name} = {report.value:.3g} ± {report.standard_error:.2g}, "
            f"with a spread of {report.relative_spread:.0%}"
        )
    print(f"RMSE of the subjects' curves: {card.metrics.train.rmse:.2f} mg/L")


if __name__ == "__main__":
    main()
