"""Write the example data to the directory given as an argument, or to the current one.

drag.csv, drag.xlsx: wind-tunnel readings of `drag = 0.235 * density * speed**2 * area`.
lotka_volterra.csv: prey and predators, sampled 36 times.
dose_response.csv: a viability assay with an IC50 of 12, and one misplaced decimal point.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp


def generate_drag_table(row_count: int = 500, noise: float = 0.005, seed: int = 0) -> pd.DataFrame:
    """Drag on spheres in SI units. `noise` is the relative standard deviation of the force."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "density": rng.uniform(0.9, 1.4, row_count).round(3),
            "speed": rng.uniform(5, 40, row_count).round(2),
            "area": rng.uniform(0.05, 0.5, row_count).round(4),
        }
    )
    exact_drag = 0.235 * table["density"] * table["speed"] ** 2 * table["area"]
    return table.assign(drag=(exact_drag * rng.normal(1, noise, row_count)).round(4))


def generate_lotka_volterra(end_time: float = 3.5) -> pd.DataFrame:
    """Sample `x' = 1.5x - xy`, `y' = xy - 3y` from (1, 1), at steps of 0.1 up to `end_time`."""

    def compute_rates(_: float, state: np.ndarray) -> list[float]:
        prey, predator = state
        return [1.5 * prey - prey * predator, prey * predator - 3 * predator]

    times = np.arange(round(end_time * 10) + 1) / 10
    states = solve_ivp(
        compute_rates, (0, end_time), [1, 1], "DOP853", times, rtol=1e-12, atol=1e-12
    ).y
    return pd.DataFrame({"t": times, "prey": states[0], "predator": states[1]})


def generate_dose_response(seed: int = 1) -> pd.DataFrame:
    """Triplicates of a four-parameter logistic curve. Row 17 is ten times too large."""
    dose = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000], 3)
    exact = 5 + 95 / (1 + (dose / 12) ** 1.3)
    sd = (2 + 0.02 * exact).round(1)
    viability = np.random.default_rng(seed).normal(exact, sd).round(1)
    viability[16] = round(10 * viability[16])
    return pd.DataFrame({"dose": dose, "viability": viability, "sd": sd})


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    generate_drag_table().to_csv(output_directory / "drag.csv", index=False)
    generate_drag_table().to_excel(output_directory / "drag.xlsx", index=False)
    generate_lotka_volterra().to_csv(output_directory / "lotka_volterra.csv", index=False)
    generate_dose_response().to_csv(output_directory / "dose_response.csv", index=False)
    names = "drag.csv, drag.xlsx, lotka_volterra.csv and dose_response.csv"
    print(f"Wrote {names} in {output_directory.resolve()}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
