"""The basis classes. `registry` maps a spec's basis names to them."""
