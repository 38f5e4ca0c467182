"""Estimate each field's offset and size, so that the user's units do not matter."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.spec.base import InputError
from kan_engine.tasks.pde.collocation import compute_jet_sizes, draw_points
from kan_engine.tasks.pde.measurements import MeasuredValues
from kan_engine.tasks.pde.problem import PdeProblem, Region
from kan_engine.tasks.pde.solution import Solution

SAMPLE_POINTS = 512
MIN_RELATIVE_RANGE = 1e-10
"""Of known values. A smaller range is rounding error, such as that of `sin(pi*x)` at x = 1."""
MAX_SCALED_SIZE = 4.0
"""A trial solution beyond this many scales from the shift shows that the scale is too small."""
_DIFFERENCE_STEP = 1e-6


def estimate_scaling(problem: PdeProblem, measured: MeasuredValues | None) -> PdeScaling:
    """Take a field's range from its known values, or else balance it against what drives it."""
    field_count = len(problem.system.fields)
    scaling = PdeScaling.from_task(problem.task, [0.0] * field_count, [1.0] * field_count)
    regions, generator = problem.create_window(scaling).regions, torch.Generator().manual_seed(0)
    samples = [draw_points(scaling, each.at, SAMPLE_POINTS, generator) for each in regions]
    samples = [points.to(problem.device) for points in samples]
    shifts, known_ranges = [0.0] * field_count, [0.0] * field_count
    for index in range(field_count):
        values = _collect_known_values(problem, regions[1:], samples[1:], index)
        if measured and len(own := measured.get_field_values(index)):
            limits = own.quantile(own.new_tensor([0.01, 0.99]))  # An outlier is no scale.
            values = torch.cat([values, limits])
        if len(values):
            lower, upper = map(float, values.aminmax())
            shifts[index], known_ranges[index] = (lower + upper) / 2, (upper - lower) / 2
    scales = [
        0.0 if size <= MIN_RELATIVE_RANGE * abs(shift) else size
        for shift, size in zip(shifts, known_ranges, strict=True)
    ]
    # A field may be driven by another one whose size the previous pass found.
    for _ in range(field_count):
        current = replace(scaling, field_shifts=tuple(shifts), field_scales=tuple(scales))
        pairs = zip(regions, samples, strict=True)
        balanced = torch.stack([_balance_terms(problem, *pair, current) for pair in pairs])
        scales = [
            size if scale <= MIN_RELATIVE_RANGE**0.5 * size else scale
            for scale, size in zip(scales, balanced.amax(dim=0).tolist(), strict=True)
        ]
    scales = [scale or abs(shift) or 1.0 for shift, scale in zip(shifts, scales, strict=True)]
    return replace(scaling, field_shifts=tuple(shifts), field_scales=tuple(scales))


def enlarge_scaling(problem: PdeProblem, solution: Solution) -> PdeScaling | None:
    """Return a scaling that fits `solution`, or None if its own scaling does."""
    scaling = solution.scaling
    points = draw_points(scaling, {}, SAMPLE_POINTS, torch.Generator().manual_seed(0))
    values = solution.compute_jets(points.to(problem.device), problem.value_space)[0]
    sizes = ((values - solution.field_shifts) / solution.field_scales).square().mean(dim=1).sqrt()
    is_large = (sizes > MAX_SCALED_SIZE) & sizes.isfinite()
    if not is_large.any():
        return None
    shifts, scales = solution.field_shifts[:, 0], solution.field_scales[:, 0]
    return replace(
        scaling,
        field_shifts=tuple(values.mean(dim=1).where(is_large, shifts).tolist()),
        field_scales=tuple(
            (2 * values.std(dim=1)).maximum(scales).where(is_large, scales).tolist()
        ),
    )


def check_finite_terms(regions: Sequence[Region], residuals: Sequence[Tensor]) -> None:
    """Raise `InputError` for a term whose RMS residual at the first weights is not finite."""
    for region, rms in zip(regions, residuals, strict=True):
        if region.terms and not rms.isfinite().all():
            text = " and ".join(repr(term.text[:80]) for term in region.terms)
            raise InputError(
                "nonfinite_equation",
                f"{text} has no finite value on most of its region, with the fields near their "
                "known values. Check its divisions, logarithms and roots, and the guesses.",
            )


def _collect_known_values(
    problem: PdeProblem, regions: Sequence[Region], samples: list[Tensor], field_index: int
) -> Tensor:
    """Return the values that Dirichlet conditions give a field, or else its Robin conditions."""
    dirichlet, robin = [problem.to_tensor([])], [problem.to_tensor([])]
    for region, points in zip(regions, samples, strict=True):
        [term] = region.terms
        if term.is_affine and {each.field_index for each in term.derivatives} == {field_index}:
            block = region.build_block(points)
            zeros = points.new_zeros(len(block.space.channels), len(problem.system.fields), 1)
            offsets, coefficients, _ = block.linearize(zeros, problem.lower_bounds)
            values = -offsets[0] / coefficients[0, 0, field_index]
            (dirichlet if len(term.derivatives) == 1 else robin).append(values[values.isfinite()])
    return values if len(values := torch.cat(dirichlet)) else torch.cat(robin)


def _balance_terms(
    problem: PdeProblem, region: Region, points: Tensor, scaling: PdeScaling
) -> Tensor:
    """Return the size of each field that would cancel the region's other terms, or 0.

    Fields of known size are random, and the others are constant. The response is assumed to vary as
    fast as the forcing does, which errs on the small side for a concentrated source.
    """
    block, min_wavenumber = region.build_block(points), problem.config.collocation.min_wavenumber
    constants = problem.initial_values
    sizes = compute_jet_sizes(scaling, block, [min_wavenumber] * len(points))
    noise = torch.rand(
        (*sizes.shape[:2], points.shape[1]), generator=torch.Generator().manual_seed(0)
    )
    jets = sizes * (2 * noise.to(points) - 1)
    jets[0] += problem.to_tensor(scaling.field_shifts)[:, None]
    residuals, gradients, _ = block.linearize(jets, constants)
    wavenumbers = []
    for axis, (lower, upper) in enumerate(scaling.limits):
        moved = points.clone()
        moved[axis] += 0 if axis in region.at else _DIFFERENCE_STEP * (upper - lower) / 2
        change = region.build_block(moved).evaluate(jets, constants) - residuals
        ratios = _compute_rms(change) / _compute_rms(residuals) / _DIFFERENCE_STEP
        wavenumbers.append(max(min_wavenumber, float(ratios.nan_to_num(0, 0).max())))
    unit_scaling = replace(scaling, field_scales=(1.0,) * len(scaling.field_scales))
    terms = gradients * compute_jet_sizes(unit_scaling, block, wavenumbers)
    sensitivities = _compute_rms(terms.norm(dim=1))
    return (_compute_rms(residuals)[:, None] / sensitivities).nan_to_num(0, 0).amax(dim=0)


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().nanmean(dim=-1).sqrt()
