"""Bases and layers in plain PyTorch: the reference definition that every backend must match."""
