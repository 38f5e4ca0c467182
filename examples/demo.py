"""Train a table model and a KAN-ODE, and solve a PDE, through a real server and worker.

The server's home is a temporary directory, which is deleted on exit.
"""

import os
import tempfile
import time

import numpy as np
from make_data import generate_drag_table, generate_lotka_volterra

from kansmith import Client, Run
from kansmith.cli.server import temporary_server

STATES = ["prey", "predator"]
NETWORKS = {
    "AddKAN": [{"kind": "add", "width": 10}, {"kind": "add"}],
    "MultKAN": [{"kind": "mult", "width": 10, "additive": 5}, {"kind": "add"}],
    "LeanKAN": [{"kind": "add", "width": 10}, {"kind": "lean", "multiplied": 5}],
}


def fit_table(client: Client) -> None:
    print("\nA table: 500 noisy readings of drag = 0.235 * density * speed**2 * area")
    run = client.fit(generate_drag_table(), target="drag", formula=True)
    model = run.wait()
    print_results(run, "{}")
    row = {"density": 1.2, "speed": 20.0, "area": 0.25}
    predicted = model.predict(row)["drag"][0]
    print(f"  prediction: drag = {predicted:.2f} at {row}; the law gives 28.20")


def fit_trajectory(client: Client) -> None:
    print("\nA trajectory: 36 points of prey' = 1.5 prey - prey predator,")
    print("                        predator' = prey predator - 3 predator")
    network = {"layers": NETWORKS["LeanKAN"]}
    frame = generate_lotka_volterra()
    run = client.fit(frame, time="t", states=STATES, network=network, formula=True)
    run.wait()
    print_results(run, "d({})/dt")
    expected = generate_lotka_volterra(end_time=14)
    simulated = run.network_model().simulate({"prey": 1, "predator": 1}, expected["t"]).frame()
    error = np.mean((simulated[STATES].to_numpy() - expected[STATES].to_numpy())[36:] ** 2)
    print(f"  forecast:   the network's MSE is {error:.1e} from t = 3.6 to 14, which it never saw")


def solve_pde(client: Client) -> None:
    print("\nA PDE: Burgers' equation u_t + u u_x = 0.01/pi u_xx, which forms a shock at x = 0")
    model = client.solve(
        domain={"t": (0, 1), "x": (-1, 1)},
        fields="u",
        equations="diff(u, t) + u*diff(u, x) = 0.01/pi*diff(u, x, 2)",
        conditions=["t=0: u = -sin(pi*x)", "x=-1: u = 0", "x=1: u = 0"],
        tolerance=1e-3,
    ).wait()
    error = model.pde.error_estimate
    print(f"  network:    {model.parameters:,} parameters, estimated relative error {error:.0e}")
    predicted = model.predict({"t": 1.0, "x": 0.5})["u"][0]
    print(f"  prediction: u = {predicted:.3f} at t = 1, x = 0.5; the exact solution gives -0.376")


def print_results(run: Run, lhs_template: str) -> None:
    """`lhs_template` formats an output's name as the left-hand side of its formula."""
    for label, model in (("network:", run.network_model()), ("formula:", run.formula_model())):
        if model is None:
            print(f"  {label:11} none fits well")
            continue
        error = model.metrics.held_out.rmse
        print(f"  {label:11} {model.parameters:,} parameters, held-out RMSE {error:.3g}")
    if formula := run.formula():
        for name, expression in formula.display.items():
            print(f"{'':14}{lhs_template.format(name)} = {expression}")


def print_parameter_counts(client: Client) -> None:
    print("\nParameters of a [2, 10, 2] network on a grid of 5")
    networks = [{"grid": 5, "layers": layers} for layers in NETWORKS.values()]
    for name, count in zip(NETWORKS, client.count_parameters(networks, 2, 2), strict=True):
        print(f"  {name:8} {count.parameters}")


def main() -> None:
    start_time = time.monotonic()
    for name in [name for name in os.environ if name.startswith("KANSMITH_")]:
        del os.environ[name]  # The demo must not write to a configured deployment.
    with tempfile.TemporaryDirectory() as home:
        os.environ["KANSMITH_HOME"] = home
        print("Starting a server and a worker. The first start also compiles the kernels.")
        with temporary_server() as (url, key), Client(url, key) as client:
            fit_table(client)
            fit_trajectory(client)
            solve_pde(client)
            print_parameter_counts(client)
    elapsed_seconds = time.monotonic() - start_time
    print(f"\nDone in {elapsed_seconds:.0f} s. `kansmith serve` starts your own server.")


if __name__ == "__main__":
    main()
