"""Requests and reports as pydantic documents. Nothing here imports torch, NumPy or pandas."""
