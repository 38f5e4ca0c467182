"""Find the inputs at which a prediction is largest, smallest or equal to a target."""
