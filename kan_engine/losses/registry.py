"""The loss for each name that `training.loss` accepts."""

from kan_engine.losses.base import Loss
from kan_engine.losses.cauchy import CauchyLoss
from kan_engine.losses.huber import HuberLoss
from kan_engine.losses.squared import SquaredLoss

LOSSES: dict[str, Loss] = {
    "squared": SquaredLoss(),
    "huber": HuberLoss(),
    "cauchy": CauchyLoss(),
}
