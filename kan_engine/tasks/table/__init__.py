"""Regression and classification on tables of independent rows."""
