"""Reading and editing a trained network: attribution, sparsity, pruning and symbolic edges."""
