"""Every trainable `Function`: networks, ensembles, formulas and vector fields."""
