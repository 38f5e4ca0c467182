"""The PyTorch definitions of the Triton kernels, with the kernels' own signatures."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from kan_engine.nn.layers.features import NORMALIZERS, compute_silu_derivative
from kan_engine.nn.layers.kan import compute_exclusive_products


def normalize_inputs(features, x, grids):
    center, radius = grids[..., None].unbind(1)
    function, derivative = NORMALIZERS[features.normalizer]
    z = function((x - center) / radius)
    return z, derivative(z) / radius


def compute_features(kernels, x, grids):
    z, _ = normalize_inputs(kernels.features, x, grids)
    parts = kernels.features.basis(z), torch.nn.functional.silu(x)[..., None]
    return torch.cat(parts, dim=-1).mT.contiguous()


def pull_back(kernels, x, grids, cotangent):
    z, z_derivative = normalize_inputs(kernels.features, x, grids)
    parts = (
        kernels.features.basis.compute_derivatives(z) * z_derivative[..., None],
        compute_silu_derivative(x)[..., None],
    )
    return (torch.cat(parts, dim=-1).mT[:, :, :, None] * cotangent).sum(dim=2)


def multiply_factors(factors):
    return factors.prod(dim=1), compute_exclusive_products(factors, dim=1)


def update_weights(weights, gradient, mean, square, schedule, cursor):
    mean_rate, square_rate, step_size, epsilon = schedule.index_select(0, cursor)[0].split(1)
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    weights -= step_size * mean / (square.sqrt() + epsilon)


@contextmanager
def replace_kernels():
    with ExitStack() as patches:
        for target, definition in {
            "features.FeatureKernels.compute_features": compute_features,
            "features.FeatureKernels.pull_back": pull_back,
            "products.multiply_factors": multiply_factors,
            "adam.update_weights": update_weights,
        }.items():
            patches.enter_context(patch(f"kan_engine.kernels.cuda.{target}", definition))
        yield
