"""The sequence of an operator's fit: a linear map, a network, symmetries, and the polish."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import skew

from kan_engine.arrays import IndexArray
from kan_engine.data.operator.components import Truncation
from kan_engine.data.operator.encoding import OperatorEncoding
from kan_engine.models.operator import OperatorModel
from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.spec.metrics import StopReason
from kan_engine.spec.network import AddSpec, DenseSpec, NetworkSpec
from kan_engine.spec.operator import MAX_COMPONENTS
from kan_engine.tasks.base import Job
from kan_engine.tasks.operator.basis import compute_output_basis
from kan_engine.tasks.operator.dataset import OperatorDataset
from kan_engine.tasks.operator.problem import BranchProblem
from kan_engine.tasks.operator.spline_trunk import fit_spline_trunk
from kan_engine.tasks.operator.symmetries import Symmetry, find_symmetries
from kan_engine.tasks.operator.training import Trainer


class SearchConfig(NamedTuple):
    linear_truncation: Truncation = Truncation(1e-7, MAX_COMPONENTS)
    input_truncation: Truncation = Truncation(3e-3, 64)
    output_truncation: Truncation = Truncation(2e-4, 40, drops_noise=True)
    max_factor_elements: int = 20_000_000
    """Patterns times squared components."""
    exact_loss: float = 1e-9
    """A linear map with a lower loss, relative to the variance between samples, is final."""
    width: int = 32
    weight_decays: tuple[float, ...] = (0.1, 1.0)
    """One short stage is run with each. Noisy data needs the larger."""
    probe_steps: int = 800
    main_steps: int = 3_000
    polish_steps: int = 1_000
    total_steps: int = 6_000
    """A larger `training.max_steps` lengthens every stage in proportion."""
    polish_rate_factor: float = 0.3
    min_network_gain: float = 0.95
    """The network is kept if its loss is below this fraction of the linear map's."""
    min_asymmetry_gain: float = 0.7
    """The symmetries are rejected if a stage without them lowers the loss to this fraction."""


CONFIG = SearchConfig()


class Candidate(NamedTuple):
    problem: BranchProblem
    operator: DeepOperator
    weight_decay: float = CONFIG.weight_decays[0]
    symmetries: Sequence[Symmetry] = ()

    @property
    def loss(self) -> float:
        """On the validation samples, or on the training samples if there are none."""
        split = self.problem.dataset.split
        samples = split.validation if len(split.validation) else split.train
        return self.problem.measure_loss(self.operator, samples)


class OperatorSearch:
    def __init__(self, job: Job, dataset: OperatorDataset) -> None:
        self.job, self.dataset, self.trainer = job, dataset, Trainer(job)
        network = job.spec.network
        self.is_network_given = bool(network and network.layers)

    def select_candidate(self) -> Candidate:
        """Fit to the training samples, and choose by the validation samples."""
        samples = self.dataset.split.train
        if isinstance(parent := self.job.parent, OperatorModel):
            problem = BranchProblem.build(self.dataset, parent.encoding, parent.operator.trunk)
            if parent.operator.correction:
                return self._train_network(Candidate(problem, parent.operator))
            return Candidate(problem, problem.fit_linear_operator(samples))
        if self.is_network_given or self.dataset.task.trunk:
            return self._train_network(self._probe_network(self._fit_linear(samples)))
        linear = self._fit_linear(samples, is_precise=True)
        variance = linear.problem.examples.projections[samples].var(axis=0).sum()
        is_exact = len(self.dataset.split.validation) or (
            len(samples) > 2 * linear.problem.encoding.feature_count
        )
        if (
            is_exact and linear.loss <= CONFIG.exact_loss * variance
        ) or self.job.progress.stop_reason:
            return linear
        probe = self._probe_network(self._fit_linear(samples))
        network = self._train_network(probe)
        return network if network.loss < CONFIG.min_network_gain * linear.loss else linear

    def polish_candidate(self, candidate: Candidate) -> Candidate:
        """Train on the validation samples too."""
        problem, samples = candidate.problem, self.dataset.split.non_test
        if candidate.operator.correction:
            steps, rate_factor = CONFIG.polish_steps, CONFIG.polish_rate_factor
            return self._run_stage(candidate, "polish", steps, samples, rate_factor)
        if self.job.parent:
            return candidate._replace(operator=problem.fit_linear_operator(samples))
        log_columns = [n for n, each in problem.encoding.scalings.items() if not each.is_linear]
        return self._fit_linear(samples, is_precise=True, log_choices=[log_columns])

    def _fit_linear(
        self,
        samples: IndexArray,
        *,
        is_precise: bool = False,
        log_choices: Sequence[Collection[str]] = (),
    ) -> Candidate:
        """Fit the trunk, and return the best linear map over the choices of log transforms."""
        dataset, task = self.dataset, self.dataset.task
        input_truncation, output_truncation = self._get_truncations(is_precise)
        basis = compute_output_basis(dataset, samples, output_truncation)
        if task.trunk:
            with self.job.progress.limit_fraction(0.2):
                trunk = self.trainer.train_trunk(task.trunk, basis)
        else:
            tolerance = max(output_truncation.tolerance / 2, 0.3 * basis.discarded_variance**0.5)
            trunk = fit_spline_trunk(basis, tolerance)
        readings = {name: values[samples] for name, values in dataset.readings.items()}
        fit_encoding = partial(
            OperatorEncoding.fit,
            task,
            dataset.scalings,
            dataset.sensors,
            readings,
            input_truncation,
        )
        candidates = []
        for log_columns in log_choices or self._list_log_choices():
            problem = BranchProblem.build(dataset, fit_encoding(log_columns), trunk)
            candidates.append(Candidate(problem, problem.fit_linear_operator(samples)))
        return min(candidates, key=lambda candidate: candidate.loss)

    def _get_truncations(self, is_precise: bool) -> tuple[Truncation, Truncation]:
        task = self.dataset.task
        inputs = CONFIG.linear_truncation if is_precise else CONFIG.input_truncation
        outputs = CONFIG.linear_truncation if is_precise else CONFIG.output_truncation
        max_count = int((CONFIG.max_factor_elements / len(self.dataset.patterns)) ** 0.5)
        if len(self.dataset.patterns) > 1:
            max_count = min(max_count, CONFIG.output_truncation.max_count)
        counts = task.input_components, task.output_components
        if self.is_network_given or task.trunk:
            feature_count, output_count = task.get_network_shape(self.job.profile)
            counts = feature_count - len(task.inputs), output_count
        return (
            inputs._replace(exact_count=counts[0]),
            outputs._replace(exact_count=counts[1], max_count=min(outputs.max_count, max_count)),
        )

    def _list_log_choices(self) -> list[Collection[str]]:
        """Offer the logarithm of the positive columns that it makes much less skewed."""
        names = []
        for name, readings in self.dataset.readings.items():
            values = readings[self.dataset.split.train].ravel()
            is_wide = readings.min() > 0 and values.max() > 3 * values.min()
            if is_wide and abs(skew(np.log(values))) < abs(skew(values)) - 0.3:
                names.append(name)
        return [(), names] if names else [()]

    def _probe_network(self, linear: Candidate) -> Candidate:
        """Train briefly with each weight decay, and return the best."""
        spec = self.job.spec.network or NetworkSpec()
        if not spec.layers:
            projection = DenseSpec(width=CONFIG.width, activation="none")
            layers = projection, AddSpec(width=CONFIG.width), AddSpec()
            spec = spec.model_copy(update={"layers": layers})
        operator = self.trainer.initialize_correction(linear.problem, linear.operator, spec)
        can_select = len(self.dataset.split.validation) and self.trainer.optimizer_name == "soap"
        probes = []
        for weight_decay in CONFIG.weight_decays if can_select else CONFIG.weight_decays[:1]:
            with self.job.progress.limit_fraction(0.15):
                candidate = Candidate(linear.problem, operator, weight_decay)
                probes.append(self._run_stage(candidate, "probe", CONFIG.probe_steps))
        return min(probes, key=lambda candidate: candidate.loss)

    def _train_network(self, candidate: Candidate) -> Candidate:
        progress = self.job.progress
        if self.dataset.task.augment:
            symmetries = find_symmetries(candidate.problem, candidate.operator)
            candidate = candidate._replace(symmetries=symmetries)
        if candidate.symmetries:
            with progress.limit_fraction(0.7):
                candidate = self._run_stage(candidate, "augmented", CONFIG.main_steps)
            # An approximate symmetry passes the test of an imprecise model, and then limits it.
            with progress.limit_fraction(0.3):
                plain = self._run_stage(
                    candidate._replace(symmetries=()),
                    "symmetry check",
                    CONFIG.probe_steps // 2,
                    rate_factor=CONFIG.polish_rate_factor,
                )
            if plain.loss > CONFIG.min_asymmetry_gain * candidate.loss:
                return candidate
            candidate = plain
        with progress.limit_fraction(0.8 if self.should_polish else 1.0):
            return self._run_stage(candidate, "train", CONFIG.main_steps)

    @property
    def stop_reason(self) -> StopReason:
        """A stage that ends on its own schedule has converged, unless the run's budget set it."""
        reason, training = self.trainer.stop_reason, self.job.spec.training
        is_scheduled = reason == "max_steps" and training.max_steps is None
        return self.job.progress.stop_reason or ("converged" if is_scheduled else reason)

    @property
    def should_polish(self) -> bool:
        return self.job.spec.training.polish and len(self.dataset.split.validation) > 0

    def _run_stage(
        self,
        candidate: Candidate,
        stage: str,
        steps: int,
        samples: IndexArray | None = None,
        rate_factor: float = 1.0,
    ) -> Candidate:
        if max_steps := self.job.spec.training.max_steps:
            steps = max(steps, steps * max_steps // CONFIG.total_steps)
        operator = self.trainer.train_correction(
            candidate.problem,
            candidate.operator,
            self.dataset.split.train if samples is None else samples,
            stage=stage,
            steps=steps,
            weight_decay=candidate.weight_decay,
            symmetries=candidate.symmetries,
            rate_factor=rate_factor,
        )
        return candidate._replace(operator=operator)
