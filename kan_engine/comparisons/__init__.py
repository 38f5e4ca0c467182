"""Comparisons of architectures: which runs to make, and what their scores show."""
