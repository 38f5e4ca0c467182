"""A SIMD vector type for Numba, for inner loops too short for LLVM to auto-vectorise.

LLVM splits a vector across as many registers as it needs.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from kan_engine.kernels import intrinsic


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: Lanes) -> None:
        element = manager.lookup(lanes_type.dtype).get_value_type()
        super().__init__(manager, lanes_type, ir.VectorType(element, lanes_type.count))


def _get_address(
    context: Any, builder: Any, lanes_type: Lanes, array: Any, value: Any, index: Any
) -> Any:
    start = builder.gep(context.make_array(array)(context, builder, value).data, [index])
    return builder.bitcast(start, context.get_value_type(lanes_type).as_pointer())


@intrinsic(prefer_literal=True)
def zeros(typing: Any, array: Any, count: Any) -> Any:
    """Return a zero vector with the dtype of `array`. `count` must be a compile-time constant."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return Lanes(array.dtype, count.literal_value)(array, count), generate_code


@intrinsic
def load(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """Load a vector of the type of `like` from contiguous `array`, at the flat `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _get_address(context, builder, like, array, *arguments[1:])
        return builder.load(address, typ=context.get_value_type(signature.return_type), align=1)

    return like(like, array, types.intp), generate_code


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(
            arguments[2], _get_address(context, builder, lanes, array, *arguments[:2]), align=1
        )

    return types.none(array, types.intp, lanes), generate_code


def _broadcast_scalar(builder: Any, vector: Any, number: Any) -> Any:
    empty = vector(ir.Undefined)
    first = builder.insert_element(empty, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), vector.count)(None))


@intrinsic
def splat(typing: Any, like: Any, number: Any) -> Any:
    """Broadcast `number` to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast_scalar(builder, arguments[0].type, arguments[1])

    return like(like, like.dtype), generate_code


@intrinsic
def splat_at(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """Broadcast the element at the flat `index` of contiguous `array` to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, vector = context.make_array(array)(context, builder, arguments[1]).data, arguments[0]
        number = builder.load(builder.gep(data, [arguments[2]]), typ=vector.type.element)
        return _broadcast_scalar(builder, vector.type, number)

    return like(like, array, types.intp), generate_code


@intrinsic
def where_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return then(left, right, then, otherwise), generate_code


@intrinsic
def reduce_sum(typing: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        function_type = ir.FunctionType(vector.element, [vector.element, vector])
        name = f"llvm.vector.reduce.fadd.v{lanes.count}f{lanes.dtype.bitwidth}"
        add = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(add, [vector.element(-0.0), arguments[0]], fastmath=("reassoc",))

    return lanes.dtype(lanes), generate_code


def _define_operator(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(typing: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return left(left, right), generate_code

    def call_instruction(left: Any, right: Any) -> Any:
        return apply_instruction(left, right)

    @overload(operation, jit_options={"forceinline": True})
    def select_implementation(left: Any, right: Any) -> Any:
        return call_instruction if isinstance(left, Lanes) and left == right else None


_define_operator(operator.add, "fadd")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
