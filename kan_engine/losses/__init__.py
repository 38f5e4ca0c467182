"""Losses of residuals. They import no array library, so that a spec can validate their names."""
