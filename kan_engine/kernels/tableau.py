"""Explicit Runge-Kutta methods, as Butcher tableaux."""

from typing import NamedTuple

import numpy as np
from scipy.integrate import RK45

from kan_engine.arrays import Array


class Tableau(NamedTuple):
    a: Array
    """(stages + 1, stages): each stage's coefficients, and in the last row the weights b."""
    c: Array
    """(stages + 1): the nodes, as fractions of the step."""
    order: int


class EmbeddedMethod(NamedTuple):
    """A method whose last stage, at the step's end, also gives an error and a dense output."""

    tableau: Tableau
    error_weights: Array
    """(stages + 1)"""
    dense_output_weights: Array
    """(stages + 1, degree): each stage's weight as a polynomial in the fraction of the step."""


def make_tableau(order: int, *rows: list[float]) -> Tableau:
    """From the rows of a Butcher table below the first, ending with the weights b."""
    a = np.zeros((len(rows) + 1, len(rows)))
    for stage, row in enumerate(rows, start=1):
        a[stage, :stage] = row[:stage]
    return Tableau(a, a.sum(axis=1), order)


RK4 = make_tableau(4, [1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6])
DORMAND_PRINCE = make_tableau(5, *RK45.A[1:], RK45.B)
DORMAND_PRINCE_EMBEDDED = EmbeddedMethod(DORMAND_PRINCE, np.array(RK45.E), np.array(RK45.P))
