"""Plots as SVG or PNG. These modules import matplotlib, so routes import them lazily."""
