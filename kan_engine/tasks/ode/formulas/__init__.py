"""Symbolic regression for the rates of an ODE."""
