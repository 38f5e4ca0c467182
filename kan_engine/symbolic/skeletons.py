"""Skeletons: short sums and products of general building blocks in one argument `u`.

A constant's first letter gives the distribution of its starting values (see `sample_starts`).
"""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels.tape import Tape, compile_tape
from kan_engine.spec.expression import Expression, collect_constants, with_constants
from kan_engine.spec.parsing import parse_expression
from kan_engine.symbolic.conversion import to_form
from kan_engine.symbolic.degeneracy import PERIODIC_FUNCTIONS
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import Form, Input, iter_factors
from kan_engine.symbolic.least_squares import Indices

ARGUMENT = Input(0, is_positive=True)
MAX_CONSTANTS = 7
STARTS_PER_CONSTANT = 10
"""For each constant on which a skeleton depends nonlinearly."""

_POWERS = ("u", "1/u", "u**n")
_SIMPLE_BLOCKS = (
    "exp(k*u)", "exp(1/(k*u))", "(1 - exp(k*u))", "1/(1 + k*u)", "u/(1 + k*u)", "log(s*u)",
)  # fmt: skip
_SHAPED_BLOCKS = (
    "1/(1 + k*u**2)", "1/(1 + k*u)**2", "log(1 + k*u)", "(1 + k*u)**p", "(1 + k*u**2)**p",
    "1/(1 + (s*u)**p)",
    "exp(-(s*u)**p)", "(1 - exp(-(s*u)**p))", "(1 - exp(k*u))**p",
    "log(s*u)**p", "log(1/(s*u))**p",
)  # fmt: skip
_LOCATED_BLOCKS = (
    "exp(-(w*(u - m))**2)", "1/(1 + (w*(u - m))**2)", "1/(1 + exp(v*(u - m)))",
    "(1 - exp(v*(u - m)))**2",
)  # fmt: skip
_RARE_BLOCKS = ("1/(1 - exp(k*u))", "log(1 + k*u**2)", "tanh(s*u)", "atan(s*u)")
"""These occur only alone or times a power."""
_PERIODIC_BODIES = ("a*sin(s*u)", "a*sin(s*u)**2", "a*cos(s*u)", "a*cos(s*u) + a")
_OUTER_FUNCTIONS = {"": "%s", "log": "exp(%s)", "reciprocal": "1/(%s)", "square": "sqrt(%s)"}


class Skeleton(NamedTuple):
    """A function that is fitted to a transform of the target."""

    transform: str
    """A key of `_OUTER_FUNCTIONS`."""
    expression: Expression
    """The function of `u` that gives the target itself."""
    form: Form
    length: float
    tape: Tape
    """Gives the transformed target."""
    constant_names: tuple[str, ...]
    linear_indices: Indices

    @property
    def is_periodic(self) -> bool:
        return any(factor.function in PERIODIC_FUNCTIONS for factor in iter_factors(self.form))


@cache
def list_skeletons() -> list[Skeleton]:
    """Return the skeletons in order of description length."""
    skeletons, description_length = [], DescriptionLength.for_table(1)
    for transform, template in dict.fromkeys(_iter_templates()):
        text = _number_constants(template)
        inner = parse_expression(text, ["u"])
        names = tuple(collect_constants([inner]))
        if len(names) <= MAX_CONSTANTS:
            expression = parse_expression(_OUTER_FUNCTIONS[transform] % text, ["u"])
            form = _convert_generic_expression(expression, names)
            linear = np.flatnonzero([name.startswith("a") for name in names])
            length, tape = description_length.measure_form(form), compile_tape([inner], ["u"])
            skeletons.append(Skeleton(transform, expression, form, length, tape, names, linear))
    return sorted(skeletons, key=lambda skeleton: skeleton.length)


def _convert_generic_expression(expression: Expression, names: tuple[str, ...]) -> Form:
    """Convert with distinct values of the constants, so that no two terms merge or cancel."""
    values = {name: 1.1 + 0.13 * index**0.5 for index, name in enumerate(names)}
    return to_form(with_constants(expression, values), {"u": ARGUMENT})


def _number_constants(template: str) -> str:
    counter = itertools.count(1)
    return re.sub(r"\b[akmnpsvw]\b", lambda match: f"{match[0]}{next(counter)}", template)


def _iter_templates() -> Iterator[tuple[str, str]]:
    blocks = (*_SIMPLE_BLOCKS, *_SHAPED_BLOCKS, *_LOCATED_BLOCKS)
    bodies = [f"a*{block}" for block in (*_POWERS, *blocks)]
    for block, power in itertools.product(("u**n", *blocks), _POWERS):
        bodies.append(f"a*{block} + a*{power}")
        if block != "u**n":
            bodies.append(f"a*{block}*{power}")
    bodies += [f"a*{block} + a*{block}" for block in blocks]
    bodies += [f"a*{a}*{b}" for a, b in itertools.combinations_with_replacement(_SIMPLE_BLOCKS, 2)]
    bodies += ["a*(exp(k*u) - exp(k*u))", "a*exp(k*u) + a*exp(k*u) + a*exp(k*u)"]
    for body in bodies:
        yield from (("", body), ("", f"{body} + a"))
    rare = [f"a*{block}{factor}" for block in _RARE_BLOCKS for factor in ("", "*u", "/u", "*u**n")]
    yield from (("", body) for body in (*rare, *_PERIODIC_BODIES))
    for transform in _OUTER_FUNCTIONS:
        inner = [f"a*{block}" for block in ("u**n", *_SIMPLE_BLOCKS) if transform]
        for variable in ("u", "log(u)"):
            powers = [f"a*{variable}**{degree}" for degree in (1, 2, 3, 4)]
            inner += [" + ".join(powers[:degree]) for degree in (2, 3, 4)]
            inner += [f"{powers[0]} + {powers[2]}", f"{powers[1]} + {powers[3]}"]
        yield from ((transform, f"a + {body}") for body in inner)


def sample_starts(skeleton: Skeleton, u: Array, rng: np.random.Generator) -> Array:
    """Return (starts, constants) for the sorted argument values `u`.

    `a` is linear. `s` is a positive and `k` a signed scale, whose reciprocal is near the data.
    `n` is the exponent of `u` itself, and `p` that of a block. `m` is a location, and `w` a
    positive and `v` a signed reciprocal width.
    """
    nonlinear_count = len(skeleton.constant_names) - len(skeleton.linear_indices)
    shape = (len(skeleton.constant_names), max(STARTS_PER_CONSTANT * nonlinear_count, 1))
    magnitudes = np.sort(np.abs(u[u != 0]))
    low, high = 0.3 / magnitudes[-1], 3 / magnitudes[len(magnitudes) // 10]
    # A Latin hypercube. Decays are more common than growth, so most signs are negative.
    fractions = (rng.random(shape).argsort(axis=1) + 0.5) / shape[1]
    signs = np.where(rng.random(shape) < 0.55, -1.0, 1.0)
    starts = np.zeros(shape)
    for index, name in enumerate(skeleton.constant_names):
        if (role := name[0]) in "ks":
            starts[index] = low * (high / low) ** fractions[index]
        elif role in "np":
            starts[index] = 0.3 * (45 if role == "n" else 14) ** fractions[index]
        elif role in "vw":
            starts[index] = 2 * 15 ** fractions[index] / (u[-1] - u[0])
        elif role == "m":
            starts[index] = u[(fractions[index] * len(u)).astype(int)]
        if role in "knpv":
            starts[index] *= signs[index]
    return starts.T.copy()
