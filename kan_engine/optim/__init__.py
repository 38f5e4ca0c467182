"""One training loop (`loop.train`), and the objectives and optimisers that plug into it."""
