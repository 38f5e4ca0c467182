"""Symbolic regression: a best-first search over sums of products, by description length."""
