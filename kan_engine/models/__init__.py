"""Trained models: what they offer, and their file format."""
