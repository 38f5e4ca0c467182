"""The layer classes. `registry` maps a spec's layer kinds to them."""
