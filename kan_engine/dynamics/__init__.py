"""ODE integrators, rollouts, multiple shooting and state estimation."""
