"""PDE benchmarks: accuracy and time with default settings, layer kinds, and peers."""
