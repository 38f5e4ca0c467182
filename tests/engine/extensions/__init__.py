"""Examples of a new task, loss and transform, each in one file."""
