"""Compiled Jacobians for inference."""
