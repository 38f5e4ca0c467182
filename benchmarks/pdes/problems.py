"""PDE tasks with reference solutions."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import BarycentricInterpolator

from kan_engine.arrays import Array
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.spec.parsing import parse_expression

TEST_POINTS = 5000
MEASUREMENTS = 300
RELATIVE_NOISE = 0.01


class Problem(NamedTuple):
    id: str
    task: dict[str, Any]
    solution: Mapping[str, str] | str
    """An expression for each field, or a key of `SOLVERS`."""
    constants: Mapping[str, float] | None = None
    """The true values, in an inverse problem."""

    def sample_solution(self, rng: np.random.Generator, row_count: int) -> pd.DataFrame:
        domain = self.task["domain"]
        points = {name: rng.uniform(*limits, row_count) for name, limits in domain.items()}
        if isinstance(self.solution, str):
            return pd.DataFrame(points | {"u": SOLVERS[self.solution](points["t"], points["x"])})
        tensors = {name: torch.from_numpy(values) for name, values in points.items()}
        fields = {
            name: evaluate_expression(parse_expression(text, domain), tensors).numpy()
            for name, text in self.solution.items()
        }
        return pd.DataFrame(points | fields)

    def sample_data(self, seed: int) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Return exact test points, and the noisy measurements of an inverse problem."""
        rng, fields = np.random.default_rng(seed), self.task["fields"]
        test = self.sample_solution(rng, TEST_POINTS)
        if not self.constants:
            return test, None
        measurements = self.sample_solution(rng, MEASUREMENTS)
        noise = rng.standard_normal((MEASUREMENTS, len(fields)))
        measurements[fields] += RELATIVE_NOISE * test[fields].std().to_numpy() * noise
        return test, measurements

    def compute_error(self, test: pd.DataFrame, predicted: Mapping[str, Array]) -> float:
        """Return the worst field's RMSE over its standard deviation."""
        return max(
            float(np.sqrt(np.mean((predicted[name] - test[name]) ** 2)) / test[name].std())
            for name in self.task["fields"]
        )


def solve_burgers(t: Array, x: Array, viscosity: float = 0.01 / np.pi) -> Array:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = x[:, None] - np.sqrt(4 * viscosity * t)[:, None] * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * viscosity))
    return -(np.sin(np.pi * y) * density).sum(1) / density.sum(1)


def solve_allen_cahn(t: Array, x: Array, node_count: int = 300) -> Array:
    """Chebyshev collocation in x and Radau in t."""
    nodes = np.cos(np.pi * np.arange(node_count + 1) / node_count)
    signs = np.r_[2, np.ones(node_count - 1), 2] * (-1.0) ** np.arange(node_count + 1)
    derivative = np.outer(signs, 1 / signs) / (nodes[:, None] - nodes + np.eye(node_count + 1))
    derivative -= np.diag(derivative.sum(1))
    interior = np.r_[0, np.ones(node_count - 1), 0]
    diffusion = 0.001 * interior[:, None] * (derivative @ derivative)
    solution = solve_ivp(
        lambda _, u: diffusion @ u + 5 * interior * (u - u**3),
        (0, 1),
        nodes**2 * np.cos(np.pi * nodes),
        "Radau",
        jac=lambda _, u: diffusion + np.diag(5 * interior * (1 - 3 * u**2)),
        dense_output=True,
        rtol=1e-9,
        atol=1e-11,
    ).sol
    interpolation = BarycentricInterpolator(nodes, np.eye(node_count + 1))(x)
    return np.einsum("pn,np->p", interpolation, solution(t))


def solve_quench(t: Array, x: Array) -> Array:
    """The Fourier series of the heat equation from u = 1, with u = 0 on both faces."""
    wavenumbers = np.pi * np.arange(1, 800, 2)[:, None]
    return (4 / wavenumbers * np.sin(wavenumbers * x) * np.exp(-(wavenumbers**2) * t)).sum(0)


SOLVERS: dict[str, Callable[[Array, Array], Array]] = {
    "burgers": solve_burgers,
    "allen_cahn": solve_allen_cahn,
    "quench": solve_quench,
}


def create_problem(
    id: str,
    domain: Mapping[str, Sequence[float]],
    equations: Sequence[str],
    solution: Mapping[str, str],
    conditions: Mapping[str, Sequence[str]],
    **task: Any,
) -> Problem:
    """Derive conditions from the solution.

    Args:
        conditions: For a coordinate (both faces, or the lower one of `t`) or a face such as `x+`,
            left sides such as `diff({u}, x)`. Each is set to its value for the solution.
    """
    names = {name: name for name in solution}
    values = {name: f"({text})" for name, text in solution.items()}
    listed = [
        {
            "at": {key[0]: domain[key[0]][side == "+"]},
            "equation": f"{template.format(**names)} = {template.format(**values)}",
        }
        for key, templates in conditions.items()
        for side in key[1:] or ("-" if key == "t" else "-+")
        for template in templates
    ]
    task |= {"kind": "pde", "domain": domain, "fields": list(solution), "equations": equations}
    return Problem(id, task | {"conditions": listed}, solution)


_PLATE = "(1 - cos(2*pi*x))*(1 - cos(2*pi*y))"
_BIHARMONIC = "diff({0}, x, 4) + 2*diff({0}, x, 2, y, 2) + diff({0}, y, 4)"
_DIRICHLET = ["{u}"]

STANDARD_PROBLEMS = [
    Problem(**entry) for entry in json.loads(Path(__file__).with_name("standard.json").read_text())
]
FURTHER_PROBLEMS = [
    create_problem(
        "wave",
        {"t": [0, 1], "x": [0, 1]},
        ["diff(u, t, 2) = 4*diff(u, x, 2)"],
        {"u": "sin(pi*x)*cos(2*pi*t) + 0.5*sin(4*pi*x)*cos(8*pi*t)"},
        {"t": ["{u}", "diff({u}, t)"], "x": _DIRICHLET},
    ),
    create_problem(
        "advection",
        {"t": [0, 1], "x": [0, 2 * np.pi]},
        ["diff(u, t) + 50*diff(u, x) = 0"],
        {"u": "exp(2*sin(x - 50*t))"},
        {"t": _DIRICHLET},
        periodic=["x"],
    ),
    create_problem(
        "kdv",
        {"t": [-0.2, 0.2], "x": [-6, 6]},
        ["diff(u, t) + 6*u*diff(u, x) + diff(u, x, 3) = 0"],
        {
            "u": "12*(3 + 4*cosh(2*x - 8*t) + cosh(4*x - 64*t))"
            "/(3*cosh(x - 28*t) + cosh(3*x - 36*t))**2"
        },
        {"t": _DIRICHLET, "x": _DIRICHLET, "x+": ["diff({u}, x)"]},
    ),
    create_problem(
        "plate",
        {"x": [0, 1], "y": [0, 1]},
        [f"{_BIHARMONIC.format('u')} = {_BIHARMONIC.format(_PLATE)}"],
        {"u": _PLATE},
        {"x": ["{u}", "diff({u}, x)"], "y": ["{u}", "diff({u}, y)"]},
    ),
    create_problem(
        "schroedinger",
        {"t": [0, 2], "x": [-8, 8]},
        [
            "diff(u, t) + diff(v, x, 2)/2 + (u**2 + v**2)*v = 0",
            "diff(v, t) - diff(u, x, 2)/2 - (u**2 + v**2)*u = 0",
        ],
        {"u": "sech(x - 2*t + 2)*cos(2*x - 1.5*t)", "v": "sech(x - 2*t + 2)*sin(2*x - 1.5*t)"},
        {"t": ["{u}", "{v}"], "x": ["{u}", "{v}"]},
    ),
    create_problem(
        "boundary_layer",
        {"x": [0, 1]},
        ["0.002*diff(u, x, 2) = diff(u, x) - 1"],
        {"u": "x - exp((x - 1)/0.002)"},
        {"x": _DIRICHLET},
    ),
    create_problem(
        "film_cooling",
        {"t": [0, 2e-6], "x": [0, 4e-5], "y": [0, 2e-5]},
        ["1.63e6*diff(T, t) = 150*(diff(T, x, 2) + diff(T, y, 2))"],
        {"T": "300 + 2e-5/(t + 5e-7)*exp(-(x**2 + (y - 5e-6)**2)*1.63e6/(600*(t + 5e-7)))"},
        {
            "t": ["{T}"],
            "x-": ["diff({T}, x)"],
            "x+": ["150*diff({T}, x) + 1e6*{T}"],
            "y": ["150*diff({T}, y)"],
        },
    ),
    create_problem(
        "laplace_3d",
        {"x": [0, 1], "y": [0, 1], "z": [0, 1]},
        ["diff(u, x, 2) + diff(u, y, 2) + diff(u, z, 2) = 0"],
        {"u": "1/sqrt((x + 0.3)**2 + (y - 0.4)**2 + (z - 0.7)**2)"},
        dict.fromkeys("xyz", _DIRICHLET),
    ),
    create_problem(
        "taylor_green",
        {"t": [0, 2], "x": [0, 2 * np.pi], "y": [0, 2 * np.pi]},
        [
            "diff(u, t) + u*diff(u, x) + v*diff(u, y) + diff(p, x)"
            " = 0.1*(diff(u, x, 2) + diff(u, y, 2))",
            "diff(v, t) + u*diff(v, x) + v*diff(v, y) + diff(p, y)"
            " = 0.1*(diff(v, x, 2) + diff(v, y, 2))",
            "diff(u, x) + diff(v, y) = 0",
        ],
        {
            "u": "sin(x)*cos(y)*exp(-0.2*t)",
            "v": "-cos(x)*sin(y)*exp(-0.2*t)",
            "p": "(cos(2*x) + cos(2*y))/4*exp(-0.4*t)",
        },
        {"t": ["{u}", "{v}"], "x-": ["{p}"]},
        periodic=["x", "y"],
    ),
    create_problem(
        "fisher_4d",
        {"t": [0, 1], "x": [-3, 3], "y": [-3, 3], "z": [-3, 3]},
        ["diff(u, t) = diff(u, x, 2) + diff(u, y, 2) + diff(u, z, 2) + 6*u*(1 - u)"],
        {"u": "(1 + exp((x + 2*y + 2*z)/3 - 5*t + 2))**-2"},
        dict.fromkeys("txyz", _DIRICHLET),
    ),
    Problem(
        "quench",
        {
            "kind": "pde",
            "domain": {"t": [0, 0.2], "x": [0, 1]},
            "fields": ["u"],
            "equations": ["diff(u, t) = diff(u, x, 2)"],
            "conditions": [
                {"at": {"t": 0}, "equation": "u = 1"},
                *({"at": {"x": x}, "equation": "u = 0"} for x in (0, 1)),
            ],
        },
        "quench",
    ),
    Problem(
        "burgers_inverse",
        {
            "kind": "pde",
            "domain": {"t": [0, 1], "x": [-1, 1]},
            "fields": ["u"],
            "equations": ["diff(u, t) + a*u*diff(u, x) = nu*diff(u, x, 2)"],
        },
        "burgers",
        {"a": 1.0, "nu": 0.01 / np.pi},
    ),
]
PROBLEMS = {problem.id: problem for problem in (*STANDARD_PROBLEMS, *FURTHER_PROBLEMS)}
