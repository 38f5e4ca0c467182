"""The kernel cache is invalidated by a change to any source that a kernel depends on."""

import importlib
import pkgutil
import sys
from pathlib import Path

from numba.extending import is_jitted

import kan_engine
from kan_engine.kernels import SHARED_SOURCE_PATTERNS

ROOT = Path(kan_engine.__file__).parent


def test_checksum_covers_cross_file_callees():
    checksummed_files = {file for name in SHARED_SOURCE_PATTERNS for file in ROOT.glob(name)}
    for module_info in pkgutil.walk_packages([str(ROOT)], "kan_engine."):
        importlib.import_module(module_info.name)
    modules = [module for name, module in sys.modules.items() if name.startswith("kan_engine.")]
    kernels = [value for module in modules for value in vars(module).values() if is_jitted(value)]
    calls = {
        (Path(callee.__code__.co_filename), kernel.__code__.co_filename)
        for kernel in kernels
        for callee in iter_callees(kernel.py_func)
    }
    cross_file_callees = {callee for callee, caller in calls if str(callee) != caller}
    assert cross_file_callees
    assert cross_file_callees <= checksummed_files


def iter_callees(function):
    names = function.__code__.co_names
    for value in map(function.__globals__.get, names):
        members = [getattr(value, name, None) for name in names] if type(value) is type(sys) else []
        yield from filter(is_jitted, [value, *members])
