"""Compile every variant of every Triton kernel for sm_90, without a GPU, and print the sizes."""

import importlib
import itertools
import json
import pkgutil

import triton
from triton.backends.compiler import GPUTarget

from kan_engine.kernels import cuda


def find_kernels():
    for found in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        module = importlib.import_module(found.name)
        for value in vars(module).values():
            if isinstance(value, triton.JITFunction) and value.fn.__module__ == found.name:
                yield module, value


def compile_variants(module, kernel):
    flags = [each.name for each in kernel.params if each.is_constexpr and each.name != "BLOCK"]
    for dtype, *values in itertools.product(("fp32", "fp64"), *[(False, True)] * len(flags)):
        signature = {each.name: get_type(each, dtype) for each in kernel.params}
        constants = dict(zip(flags, values, strict=True), BLOCK=module.BLOCK_SIZE)
        source = triton.compiler.ASTSource(kernel, signature, constants)
        yield len(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"])


def get_type(parameter, dtype):
    if parameter.is_constexpr:
        return "constexpr"
    if parameter.name.endswith("_pointer"):
        return "*i64" if parameter.name == "cursor_pointer" else f"*{dtype}"
    return parameter.annotation_type


if __name__ == "__main__":
    print(json.dumps({k.__name__: list(compile_variants(m, k)) for m, k in find_kernels()}))
