"""The default trunk: a B-spline KAN that is fitted to the output basis by linear least squares.

One coordinate takes one AddKAN layer. Two take a LeanKAN layer, whose nodes are products
f(x) * g(y), and a linear layer: a truncated Tucker decomposition of a tensor-product spline.
"""

from functools import reduce

import numpy as np
import torch
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.sparse.linalg import splu

from kan_engine.arrays import FloatArray
from kan_engine.networks.network import Network, make_layers
from kan_engine.spec.network import MAX_GRID, AddSpec, DenseSpec, LeanSpec, NetworkSpec
from kan_engine.tasks.operator.basis import OutputBasis

DEGREE = 3
GRIDS = {1: (8, 16, 32, 64, 128, 256, 512, MAX_GRID), 2: (8, 16, 24, 32, 48, 64)}
"""The interval counts to try, by the number of coordinates."""
SMOOTHING_STRENGTHS = (1e-10, 1e-6, 1e-3, 1e-1)
SMOOTHING_MARGIN = 1.2
"""More smoothing is used only if it lowers the cross-validated error by this factor."""
MIN_SMOOTHED_ERROR = 1e-3
"""With a lower cross-validated error, the values have no noise that needs smoothing."""
MIN_VALIDATED_POINTS = 20
MAX_PRODUCT_NODES = 1_024


def fit_spline_trunk(basis: OutputBasis, tolerance: float) -> Network:
    """Return a trunk that changes the scaled targets by an RMS of about `tolerance` at most."""
    points, values = basis.points, basis.values.reshape(len(basis.points), -1)
    target_count, axis_count = basis.values.shape[1], points.shape[1]
    importance = np.tile(np.sqrt(basis.variances / target_count), target_count)
    for grid in GRIDS[axis_count]:
        design = _build_design(points, grid)
        coefficients = _solve_penalized(design, values, grid, axis_count, SMOOTHING_STRENGTHS[0])
        error = _measure_error(design @ coefficients - values, importance)
        if error <= tolerance or grid**axis_count > 8 * len(points):
            break
    if len(points) >= MIN_VALIDATED_POINTS:
        strength = _select_smoothing(design, values, importance, grid, axis_count)
        coefficients = _solve_penalized(design, values, grid, axis_count, strength)
    if axis_count == 1:
        layer = AddSpec(width=values.shape[1])
        spec = NetworkSpec(basis="bspline", grid=grid, degree=DEGREE, layers=(layer,))
        return assemble_network(spec, 1, [_append_silu_weights(coefficients)])
    return _factorize_surfaces(coefficients, importance, grid, tolerance)


def assemble_network(spec: NetworkSpec, input_count: int, weights: list[FloatArray]) -> Network:
    """Return a network with these weights, whose grids span [-1, 1]."""
    spec = spec.resolve_defaults(input_count, spec.layers[-1].width or 0)
    vector = torch.from_numpy(np.concatenate([part.ravel() for part in weights]))
    return Network(spec, make_layers(spec, input_count, like=vector), vector)


def _build_design(points: FloatArray, grid: int) -> sparse.csr_array:
    """Return the values of the tensor-product B-splines, (points, splines)."""
    knots = np.arange(-DEGREE, grid + DEGREE + 1) * (2 / grid) - 1
    factors = [BSpline.design_matrix(x, knots, DEGREE, extrapolate=True) for x in points.T]
    if len(factors) == 1:
        return factors[0]
    ones = np.ones((1, grid + DEGREE))
    return sparse.csr_array(sparse.kron(factors[0], ones).multiply(sparse.kron(ones, factors[1])))


def _solve_penalized(
    design: sparse.csr_array, values: FloatArray, grid: int, axis_count: int, strength: float
) -> FloatArray:
    """Fit P-splines. The penalty on third differences keeps them smooth between the points."""
    identity = sparse.eye_array(grid + DEGREE)
    differences = sparse.csr_array(np.diff(identity.toarray(), 3, axis=0))
    roughness = differences.T @ differences + 1e-9 * identity
    penalty = reduce(sparse.kronsum, [roughness] * axis_count)
    gram = design.T @ design
    matrix = gram + strength * gram.diagonal().max() * penalty
    matrix += 1e-15 * gram.diagonal().max() * sparse.eye_array(matrix.shape[0])
    return np.asarray(splu(sparse.csc_array(matrix)).solve(design.T @ values))


def _select_smoothing(
    design: sparse.csr_array, values: FloatArray, importance: FloatArray, grid: int, axis_count: int
) -> float:
    """Return the penalty strength that best predicts every seventh point from the others."""
    held_out = np.arange(3, len(values) - 3, 7)
    kept = np.setdiff1d(np.arange(len(values)), held_out)
    errors = []
    for strength in SMOOTHING_STRENGTHS:
        coefficients = _solve_penalized(design[kept], values[kept], grid, axis_count, strength)
        errors.append(
            _measure_error(design[held_out] @ coefficients - values[held_out], importance)
        )
        if errors[0] < MIN_SMOOTHED_ERROR:
            break
    return SMOOTHING_STRENGTHS[int(np.argmax(np.array(errors) <= SMOOTHING_MARGIN * min(errors)))]


def _factorize_surfaces(
    coefficients: FloatArray, importance: FloatArray, grid: int, tolerance: float
) -> Network:
    size = grid + DEGREE
    surfaces = coefficients.reshape(size, size, -1)
    weighted = surfaces * importance
    first, second = (
        np.linalg.eigh(unfolded @ unfolded.T)[1]
        for unfolded in (weighted.reshape(size, -1), weighted.swapaxes(0, 1).reshape(size, -1))
    )
    core = np.einsum("ai,bj,abk->ijk", first, second, surfaces, optimize=True).reshape(size**2, -1)
    energies = np.square(core * importance).sum(axis=1) / size**2
    order = np.argsort(energies)
    kept = order[np.cumsum(energies[order]) > tolerance**2][::-1][:MAX_PRODUCT_NODES]
    kept = kept if len(kept) else order[-1:]
    layers = LeanSpec(width=len(kept), multiplied=2), DenseSpec(width=core.shape[1])
    spec = NetworkSpec(basis="bspline", grid=grid, degree=DEGREE, layers=layers)
    edges = [
        _append_silu_weights(part) for part in (first[:, kept // size], second[:, kept % size])
    ]
    return assemble_network(spec, 2, [*edges, core[kept], np.zeros(core.shape[1])])


def _append_silu_weights(coefficients: FloatArray) -> FloatArray:
    return np.pad(coefficients, ((0, 1), (0, 0)))


def _measure_error(residuals: FloatArray, importance: FloatArray) -> float:
    return float(np.linalg.norm(residuals * importance) / np.sqrt(len(residuals)))
