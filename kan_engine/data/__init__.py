"""Column parsing, profiles, transforms, trajectories and splits."""
