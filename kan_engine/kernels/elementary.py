"""exp, sigmoid and tanh in basic arithmetic, so that loops over them vectorise.

They keep their argument's precision. Numba promotes float32 to float64 at any bare Python constant,
which would halve the vector throughput, so constants go through `cast_like`.
"""

import math
from typing import Any

import numba

from kan_engine.kernels import intrinsic, jit

_LN2_HIGH = 0.693359375
"""The high part of ln 2 (Cody-Waite reduction). Its product with an integer is exact."""
_LN2_LOW = -2.1219444005469058e-4
_FLOAT_FORMATS = {32: (23, 127, 6), 64: (52, 1023, 12)}
"""By bit width: mantissa bits, exponent bias, and the degree of the Taylor polynomial."""


@intrinsic
def cast_like(typing: Any, reference: Any, number: Any) -> Any:
    """Cast `number` to the type of `reference`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], number, reference)

    return reference(reference, number), generate_code


@intrinsic
def _exp(typing: Any, x: Any) -> Any:
    """exp(x) = 2^k exp(remainder), with k written directly into the exponent bits."""
    mantissa_bits, bias, degree = _FLOAT_FORMATS[x.bitwidth]

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [value] = arguments
        float_type = value.type
        integer_type = context.get_value_type(numba.types.Integer(f"int{x.bitwidth}"))

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=("contract",)), c, flags=("contract",))

        # Adding this constant rounds to an integer, which is left in the low mantissa bits.
        rounding_constant = float_type(1.5 * 2.0**mantissa_bits)
        rounded = multiply_add(value, float_type(1 / math.log(2)), rounding_constant)
        k = builder.fsub(rounded, rounding_constant)
        remainder = multiply_add(
            k, float_type(-_LN2_LOW), multiply_add(k, float_type(-_LN2_HIGH), value)
        )
        series = float_type(1 / math.factorial(degree))
        for power in reversed(range(degree)):
            series = multiply_add(series, remainder, float_type(1 / math.factorial(power)))
        scale = builder.shl(
            builder.add(builder.bitcast(rounded, integer_type), integer_type(bias)),
            integer_type(mantissa_bits),
        )
        return builder.fmul(series, builder.bitcast(scale, float_type))

    return x(x), generate_code


@jit(forceinline=True)
def clamp(x: float, low: float, high: float) -> float:
    """Clamp `x` to [low, high]. Unlike max and min, this propagates NaN."""
    x = cast_like(x, low) if x < cast_like(x, low) else x
    return cast_like(x, high) if x > cast_like(x, high) else x


@jit(forceinline=True)
def exp(x: float, min_argument: float) -> float:
    """Accurate to 2 ulp on [min_argument, 80], and constant outside that range."""
    return _exp(clamp(x, min_argument, 80.0))


@jit(forceinline=True)
def sigmoid(x: float) -> float:
    return cast_like(x, 1.0) / (cast_like(x, 1.0) + exp(-x, -80.0))


@jit(forceinline=True)
def tanh(x: float) -> float:
    return cast_like(x, 2.0) * sigmoid(x + x) - cast_like(x, 1.0)
