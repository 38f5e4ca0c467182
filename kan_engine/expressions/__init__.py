"""Expressions as text, tensors and export graphs. The tree is `spec.expression`."""
