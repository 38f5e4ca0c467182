"""Scores, noise models and prediction intervals."""
