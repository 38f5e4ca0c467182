"""Bounded execution of costly requests: cost estimates, admission control and job processes."""
