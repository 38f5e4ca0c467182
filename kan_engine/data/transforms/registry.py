"""The transform for each name. Model files store these names, so they must not change."""

from kan_engine.data.transforms.asinh import AsinhTransform
from kan_engine.data.transforms.base import Transform
from kan_engine.data.transforms.linear import LinearTransform
from kan_engine.data.transforms.log import LogTransform
from kan_engine.data.transforms.sine import SineTransform

TRANSFORMS: dict[str, Transform] = {
    "linear": LinearTransform(),
    "log": LogTransform(),
    "asinh": AsinhTransform(),
    "sin": SineTransform(),
}
