"""Reproduce the LeanKAN paper's experiments through the service, with its recipe and with ours.

Koenig, Kim and Deng (2025), "LeanKAN: a parameter-lean Kolmogorov-Arnold network layer with
improved memory efficiency and convergence behavior". Every figure is a mean squared error:
the median over the seeds, with the best and worst seed in brackets.
"""

import argparse
import math
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.deployments import create_deployment
from examples.make_data import generate_lotka_volterra

type Json = dict[str, Any]

# The paper trains on all of its training rows and never stops early.
SPLIT = {"validation": 0, "test": {"column": "split", "value": "test"}}
LOTKA_VOLTERRA_TASK = {"kind": "ode", "time": "t", "states": ["prey", "predator"]}
ADD = {"kind": "add"}


def build_recipes(learning_rate: float, epochs: int) -> dict[str, Json]:
    adam = {"optimizer": "adam", "learning_rate": learning_rate, "max_steps": epochs, "patience": 0}
    return {f"Adam {learning_rate:g}, {epochs:,} epochs": adam, "Kansmith's defaults": {}}


def build_network_spec(grid: int, *layers: Json) -> Json:
    return {"basis": "rbf", "grid": grid, "layers": list(layers)}


def format_mse(rmse_values: Iterable[float | None]) -> str:
    values = [math.inf if error is None else error**2 for error in rmse_values]
    return f"{statistics.median(values):.1e} ({min(values):.0e}, {max(values):.0e})"


def print_row(row: Any, *cells: str) -> None:
    print(f"    {row.label:<26}{row.parameters:>4}", *cells, f"{row.seconds:.2f} s", sep="  ")


class Experiments:
    def __init__(self, client: Any, seeds: int, epochs: int) -> None:
        self.client, self.seeds, self.epochs = client, seeds, epochs
        trajectory = generate_lotka_volterra(end_time=14)
        self.trajectory = client.upload(
            trajectory.assign(split=np.where(trajectory.t > 3.55, "test", "train"))
        )

    def run_comparison(self, data: Any, recipe: str, **settings: Any) -> Any:
        print(f"\n  {recipe}")
        return self.client.compare(data, split=SPLIT, seeds=self.seeds, **settings).wait(
            progress=False
        )

    def run_products(self) -> None:
        """One layer learns [x1 x2, x3 x4, x1 x2, x3 x4]; test error of each output"""
        x = np.random.default_rng(0).uniform(0, 1, (4, 200))
        targets = dict(zip(("z1", "z2", "z3", "z4"), [x[0] * x[1], x[2] * x[3]] * 2, strict=True))
        frame = pd.DataFrame({f"x{i + 1}": column for i, column in enumerate(x)} | targets)
        data = self.client.upload(frame.assign(split=["train"] * 150 + ["test"] * 50))
        layers = ({"kind": "lean", "multiplied": 2}, {"kind": "mult", "additive": 2, "order": 2})
        settings = {
            "target": list(targets),
            "networks": [build_network_spec(4, layer) for layer in layers],
        }
        for recipe, training in build_recipes(1e-3, 3000).items():
            for row in self.run_comparison(data, recipe, training=training, **settings).results:
                scores = [
                    self.client.runs.get(run_id).metrics.held_out.columns for run_id in row.run_ids
                ]
                cells = [format_mse(score[name].rmse for score in scores) for name in targets]
                print_row(row, *cells)

    def count_third_order_edges(self) -> None:
        """Edges of one [4, 4] layer with products of three"""
        layers = ({"kind": "lean", "multiplied": 3}, {"kind": "mult", "additive": 2, "order": 3})
        counts = self.client.count_parameters(
            [build_network_spec(4, layer) for layer in layers], 4, 4
        )
        print(f"    LeanKAN {counts[0].edges}, MultKAN {counts[1].edges}")

    def run_lotka_volterra(self) -> None:
        """Lotka-Volterra, trained to t = 3.5 and forecast to 14"""
        hidden = {"kind": "add", "width": 10}
        networks = [
            build_network_spec(5, hidden, ADD),
            build_network_spec(5, hidden, {"kind": "lean", "multiplied": 5}),
            build_network_spec(5, {"kind": "mult", "width": 10, "additive": 5}, ADD),
            {"layers": [{"kind": "dense", "width": 50}, {"kind": "dense"}]},
        ]
        self._compare_on_trajectory(build_recipes(2e-4, self.epochs), networks=networks)

    def run_small_networks(self) -> None:
        """Lotka-Volterra with 100 parameters"""
        networks = [
            build_network_spec(4, {"kind": "add", "width": 5}, {"kind": "lean", "multiplied": 3}),
            build_network_spec(4, {"kind": "mult", "width": 4, "additive": 2}, ADD),
        ]
        self._compare_on_trajectory(build_recipes(5e-3, 7000), networks=networks)

    def run_scaling_study(self) -> None:
        """Lotka-Volterra over widths and grids"""
        lineup = {"kinds": ["mult", "lean"], "widths": [2, 4, 6, 10], "grids": [3, 5]}
        self._compare_on_trajectory(build_recipes(5e-3, 7000), lineup=lineup)

    def _compare_on_trajectory(self, trainings: dict[str, Json], **settings: Any) -> None:
        for recipe, training in trainings.items():
            comparison = self.run_comparison(
                self.trajectory, recipe, task=LOTKA_VOLTERRA_TASK, training=training, **settings
            )
            for row in comparison.results:
                metrics = [self.client.runs.get(run_id).metrics for run_id in row.run_ids]
                train, test = (
                    format_mse(m[part].rmse for m in metrics) for part in ("train", "held_out")
                )
                print_row(row, "train", train, "test", test)
            for order in comparison.orders:
                print(
                    f"    {order.kind}: squared test error falls with order {2 * order.order:.1f}"
                )
            for saving in comparison.savings:
                print(f"    {saving.kind} needs {saving.factor:.1f}x fewer than {saving.than}")


EXPERIMENTS = {
    "products": Experiments.run_products,
    "third_order": Experiments.count_third_order_edges,
    "lotka": Experiments.run_lotka_volterra,
    "small": Experiments.run_small_networks,
    "scaling": Experiments.run_scaling_study,
}


def main() -> None:
    from kansmith import Client

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20_000, help="the paper uses 1,000,000")
    arguments = parser.parse_args()
    with create_deployment() as deployment:
        deployment.serve()
        with Client(deployment.url, deployment.key) as client:
            experiments = Experiments(client, arguments.seeds, arguments.epochs)
            for name in arguments.only:
                print(f"\n{EXPERIMENTS[name].__doc__}")
                EXPERIMENTS[name](experiments)


if __name__ == "__main__":
    main()
