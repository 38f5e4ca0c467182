"""Fit the formulas that a user typed to a table."""
