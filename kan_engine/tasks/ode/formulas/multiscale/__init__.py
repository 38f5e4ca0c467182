"""The formula search for stiff systems, states over decades and logarithmic sampling times."""
