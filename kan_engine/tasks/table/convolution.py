"""Scaling and training for convolutional networks."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from kan_engine.data.encoding import Encoding
from kan_engine.networks.network import Network
from kan_engine.nn.layers.base import sample_normal
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.loop import StageResult, train
from kan_engine.optim.rows import Rows
from kan_engine.spec.metrics import StopReason
from kan_engine.tasks.base import Job
from kan_engine.tasks.table.dataset import TableDataset, subsample_rows
from kan_engine.tasks.table.preprocessing import STDS_PER_UNIT, fit_encoding, fit_standard_scaling
from kan_engine.tasks.table.problem import TableProblem


@dataclass(frozen=True)
class ConvolutionConfig:
    """The settings of Adam with noise on the inputs, which acts as a penalty on the gradient."""

    noise_levels: tuple[float, ...] = (0.4, 0.1, 0.0)
    """For classifiers, in input standard deviations and positions. It would bias a regression."""
    max_loss_fraction: float = 0.1
    """Less noise is tried while the validation loss is above this fraction of a blind guess's."""
    batch_size: int = 48
    min_steps: int = 2000
    min_epochs: int = 12
    polish_fraction: float = 0.5
    max_noisy_values: int = 8_000_000
    """Bounds the memory of the noisy copies of the rows."""
    max_scaling_values: int = 1_000_000


CONFIG = ConvolutionConfig()


def select_convolution_optimizer(job: Job) -> Job:
    """Make `auto` mean Adam for convolutions, whose Jacobian is a sum over all positions."""
    network = job.parent.card.network if job.parent else job.spec.network
    if not (network and network.has_convolutions and job.spec.training.optimizer == "auto"):
        return job
    training = job.spec.training.model_copy(update={"optimizer": "adam"})
    return replace(job, spec=job.spec.model_copy(update={"training": training}))


def fit_shared_encoding(dataset: TableDataset) -> Encoding:
    """Scale all inputs alike, so that a pattern is the same numbers at every position."""
    row_count = max(1, CONFIG.max_scaling_values // len(dataset.inputs))
    cells = dataset.get_cells(dataset.inputs, subsample_rows(dataset.split.non_test, row_count))
    scaling = fit_standard_scaling(cells[~np.isnan(cells)])
    return fit_encoding(dataset, lambda _: scaling)


@dataclass(frozen=True)
class ConvolutionFit:
    """A network that Adam trained with `noise_level` on its inputs."""

    problem: TableProblem
    network: Network
    noise_level: float
    validation_loss: float
    stop_reason: StopReason
    step_count: int

    def polish_network(self) -> Network:
        steps = max(1, round(CONFIG.polish_fraction * self.step_count))
        result = _run_adam(self.problem, self.network, self.noise_level, steps, "polish")
        return self.network.with_weights(result.weights)


def train_convolutional_network(
    problem: TableProblem, network: Network, stage: str
) -> ConvolutionFit:
    """Train with the most noise that leaves the classes distinguishable."""
    training, progress = problem.training, problem.job.progress
    epoch_steps = len(problem.train.x) // (training.batch_size or CONFIG.batch_size)
    steps = training.max_steps or max(CONFIG.min_steps, CONFIG.min_epochs * epoch_steps)

    def train_with_noise(noise_level: float) -> ConvolutionFit:
        result = _run_adam(problem, network, noise_level, steps, stage)
        trained = network.with_weights(result.weights)
        loss = problem.estimate_validation_loss(trained, len(network.weights))
        return ConvolutionFit(
            problem, trained, noise_level, loss, result.stop_reason, result.step_count
        )

    if not (decoding := problem.dataset.classes):
        return train_with_noise(0.0)
    fits: list[ConvolutionFit] = []
    for noise_level in CONFIG.noise_levels:
        fits.append(train_with_noise(noise_level))
        max_loss = CONFIG.max_loss_fraction * math.log(len(decoding.classes))
        if progress.stop_reason or not problem.validation or fits[-1].validation_loss < max_loss:
            break
    return min(fits, key=lambda fit: fit.validation_loss)


def _run_adam(
    problem: TableProblem, network: Network, noise_level: float, steps: int, stage: str
) -> StageResult:
    training, seed = problem.training, problem.job.spec.seed
    optimizer = GraphedAdam(training.learning_rate, training.batch_size or CONFIG.batch_size, seed)
    is_polish = stage == "polish"
    rows = problem.non_test if is_polish else problem.train
    if noise_level:
        shape, sample_count = network.spec.input_shape or (), steps * optimizer.batch_size
        rows = _make_noisy_copies(rows, shape, noise_level, sample_count, seed + is_polish)
    return train(
        problem.build_objective(network, rows, None if is_polish else problem.validation),
        network.weights,
        optimizer,
        problem.job.progress,
        steps=steps,
        stage=stage,
        patience=training.patience or 0,
    )


def _make_noisy_copies(
    rows: Rows, shape: tuple[int, ...], noise_level: float, sample_count: int, seed: int
) -> Rows:
    """Shift each copy by part of a position along each axis, and add Gaussian noise.

    The copies are drawn ahead, so that the objective is fixed and a resumed run is the same.
    """
    row_count, input_count = rows.x.shape
    # Each copy is used twice, since every check of the loss reads all of them.
    copy_count = min(sample_count // 2, CONFIG.max_noisy_values // input_count) // row_count
    copies = rows.take(torch.arange(row_count, device=rows.x.device).repeat(max(copy_count, 1)))
    x, generator = copies.x.view(-1, *shape), torch.Generator().manual_seed(seed)
    for axis, length in enumerate(shape, start=1):
        shifts = (
            sample_normal(generator, x, len(x), *[1] * len(shape)).mul(noise_level).clamp(-1, 1)
        )
        padded = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], dim=axis)
        before, after = padded.narrow(axis, 0, length), padded.narrow(axis, 2, length)
        x = x.lerp(torch.where(shifts < 0, before, after), shifts.abs())
    x += sample_normal(generator, x, *x.shape) * (noise_level / STDS_PER_UNIT)
    return copies._replace(x=x.flatten(1))
