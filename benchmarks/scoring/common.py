"""Parsing and timing, which all suites share."""

import time

import sympy

FUNCTION_ALIASES = {"ln": sympy.log, "arcsin": sympy.asin, "arccos": sympy.acos, "abs": sympy.Abs}


def parse_expression(text, names):
    """For trusted text only: SymPy's parser executes code."""
    symbols = {name: sympy.Symbol(name) for name in names}
    return sympy.sympify(text, locals=FUNCTION_ALIASES | symbols)


def call_timed(function, *arguments, **options):
    """Return the function's result and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return result, round(time.perf_counter() - start_time, 2)


def parse_law(law):
    return parse_expression(law["formula"], [variable["name"] for variable in law["variables"]])
