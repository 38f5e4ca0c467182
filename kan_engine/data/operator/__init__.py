"""Tables with a row for each sample and point, and their encoding for operator models."""
