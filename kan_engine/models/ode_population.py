"""The stored part of a mixed-effects fit: the population's spread, and each fitted subject."""

import zlib
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.random_effects import RandomEffect
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import format_names


class Population(NamedTuple):
    """Arrays are by subject, then by effect."""

    effects: tuple[RandomEffect, ...]
    stds: Array
    """Of each effect's deviation between subjects."""
    start_time: float | None
    """The time at which all fitted trajectories start, if they share one."""
    labels: tuple[str, ...]
    checksums: tuple[int, ...]
    """From `compute_checksum`. They tell a subject from another dataset's with the same label."""
    deviations: Array
    responses: Array
    """(subjects, effects, rank): how the deviations follow the posterior's variables."""
    covariances: Array
    """(subjects, effects, effects): of the deviations, at fixed population values."""

    def get_subject_index(self, label: str | float) -> int:
        """Raise `InputError` unless `label` is a subject's, as text or as a number."""
        spellings = (
            [label] if isinstance(label, str) else [str(label), f"{label:.0f}", f"{label:.1f}"]
        )
        for spelling in spellings[: 1 if isinstance(label, str) or label % 1 else None]:
            if spelling in self.labels:
                return self.labels.index(spelling)
        raise InputError(
            "unknown_series",
            f'"series" is {label!r}, but the fitted trajectories are {format_names(self.labels)}. '
            "Leave it out for a new one.",
        )

    def find_subject(self, label: str | None, values: Array) -> str | None:
        """Return `label` if `values` (samples, states) are that fitted subject's."""
        is_fitted = label is not None and (label, compute_checksum(values)) in zip(
            self.labels, self.checksums, strict=True
        )
        return label if is_fitted else None


def compute_checksum(values: Array) -> int:
    """Return the CRC of one trajectory's first three measurements, rounded as a CSV file may be."""
    values = values[np.isfinite(values)][:3]
    return zlib.crc32(np.array([float(f"{value:.6g}") for value in values]).tobytes())
