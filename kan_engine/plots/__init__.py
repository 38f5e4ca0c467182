"""Figures that compare a model with its data."""
