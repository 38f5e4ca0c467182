"""Check the CUDA backend, and time it against the CPU and the peers."""
