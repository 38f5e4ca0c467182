"""Estimate the constants of expressions that keep their written shape, without guesses."""
