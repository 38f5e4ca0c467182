"""The command line of a benchmark whose suites are selected by name."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import kan_engine

type Suite = Callable[[argparse.Namespace], None]


def run_suites(
    parser: argparse.ArgumentParser,
    synthetic_suites: Mapping[str, Suite],
    data_suites: Mapping[str, Suite],
) -> None:
    """Parse the arguments and run the selected suites on one thread. `data_suites` need --data."""
    suites = {**synthetic_suites, **data_suites}
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="see docs/benchmarks.md")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name in data_suites and not arguments.data:
            parser.error(f"{name} needs --data")
    torch.set_num_threads(1)
    kan_engine.warm_up()
    for name in arguments.suites:
        suites[name](arguments)
