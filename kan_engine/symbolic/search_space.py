"""The constraints on a search's forms, and its interruption check."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Self

from kan_engine.optim.progress import Progress
from kan_engine.spec.expression import LIBRARY, Variable
from kan_engine.spec.formula import FormulaSpec
from kan_engine.symbolic.conversion import to_form
from kan_engine.symbolic.forms import Form, Input, iter_factors


@dataclass
class WorkCounter:
    """The tape instructions of all forms fitted so far: a measure of effort that is repeatable."""

    instruction_count: float = 0.0
    limit: float = math.inf

    def add_fit(self, instruction_count: int, row_count: int) -> None:
        """A long form also has more constants and more rewrites, and many rows cost more."""
        self.instruction_count += instruction_count * (
            0.5 + instruction_count / 60 + row_count / 1000
        )


@dataclass(frozen=True)
class SearchSpace:
    functions: Collection[str]
    """Primitives. With `sqrt` come all fractional powers."""
    max_nodes: int
    """The maximum node count of an expression."""
    max_length: float
    """The maximum description length, in nats."""
    is_interrupted: Callable[[], bool]
    max_products: int = 4000
    work: WorkCounter = field(default_factory=WorkCounter)

    @classmethod
    def from_spec(cls, spec: FormulaSpec, progress: Progress) -> Self:
        names = LIBRARY if spec.functions is None else spec.functions
        forms = (to_form(LIBRARY[name](Variable("z")), {"z": Input(0)}) for name in names)
        functions = {function for form in forms for function in _collect_functions(form)}
        return cls(
            functions, spec.max_size, 15 + 1.6 * spec.max_size, make_interrupt_check(progress)
        )

    def allows_form(self, form: Form) -> bool:
        return _collect_functions(form).issubset(self.functions)


def _collect_functions(form: Form) -> set[str]:
    used = set()
    for factor in iter_factors(form):
        used.add(factor.function)
        if factor.free or factor.power != int(factor.power):
            used.add("sqrt")
    return used - {""}


def make_interrupt_check(progress: Progress) -> Callable[[], bool]:
    """Return a check for timeout or cancellation. A search counts no optimizer steps."""
    return lambda: progress.stop_reason == "canceled" or progress.seconds_left <= 0
