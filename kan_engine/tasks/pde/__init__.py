"""Physics-informed KANs: forward and inverse problems for partial differential equations."""
