"""Select a system by local search: replace one rate, remove a flux, or merge two."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import Protocol

from kan_engine.spec.expression import Expression
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG
from kan_engine.tasks.ode.formulas.fluxes import Fluxes, get_structure
from kan_engine.tasks.ode.formulas.rate_forms import RateForms


class ScoredSystem(Protocol):
    @property
    def fluxes(self) -> Fluxes: ...

    @property
    def score(self) -> float: ...


class SystemSelection[System: ScoredSystem]:
    """The systems fitted so far. Each structure is fitted once."""

    def __init__(
        self,
        fit_system: Callable[[Fluxes], System],
        forms: RateForms,
        is_interrupted: Callable[[], bool],
    ) -> None:
        self._fit_system, self._forms, self._is_interrupted = fit_system, forms, is_interrupted
        self._systems: dict[Hashable, System] = {}

    @property
    def best(self) -> System:
        return min(self._systems.values(), key=attrgetter("score"))

    @property
    def ranked_systems(self) -> list[System]:
        """Those with a finite score, best first."""
        fitted = (each for each in self._systems.values() if each.score < math.inf)
        return sorted(fitted, key=attrgetter("score"))

    def add_systems(self, candidates: Iterable[Fluxes], limit: int | None = None) -> None:
        """Fit the first `limit` new structures. After an interruption, only a first system."""
        new = (each for each in candidates if get_structure(each) not in self._systems)
        for fluxes in islice(new, limit):
            if self._systems and self._is_interrupted():
                break
            self._systems[get_structure(fluxes)] = self._fit_system(fluxes)

    def merge_fluxes(self) -> None:
        """Share constants between the rates of the best system while its score decreases."""
        best = None
        while best is not (best := self.best):
            self.add_systems(self._forms.space.iter_merges(best.fluxes))

    def descend(self, options: Sequence[Sequence[Expression]]) -> None:
        """Run coordinate descent from the best system, over each searched rate's `options`."""
        for _ in range(FORMULA_CONFIG.max_sweeps):
            previous = self.best
            for index, expressions in enumerate(options):
                self.add_systems(self._iter_replacements(self.best.fluxes, index, expressions))
            self.merge_fluxes()
            best = None
            while best is not (best := self.best):
                self.add_systems(self._forms.space.iter_removals(best.fluxes))
            if self.best is previous:
                break

    def _iter_replacements(
        self, fluxes: Fluxes, index: int, expressions: Sequence[Expression]
    ) -> Iterator[Fluxes]:
        for expression in expressions:
            with suppress(*UNDEFINED_ERRORS):
                yield self._forms.space.replace_rate(fluxes, index, self._forms.to_form(expression))
