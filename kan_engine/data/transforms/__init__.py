"""The nonlinear functions that a column's scaling may apply."""
