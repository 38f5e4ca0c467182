"""The KAN-ODE task: learning du/dt from trajectories."""
