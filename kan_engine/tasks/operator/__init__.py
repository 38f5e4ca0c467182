"""Operator learning (DeepOKAN): from input functions to output functions."""
