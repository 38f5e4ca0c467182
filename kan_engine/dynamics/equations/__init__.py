"""Rates given wholly by expressions: implicit integration and estimation, in the user's units."""
