"""Score a trained model on other rows, and cross-validate a run."""
