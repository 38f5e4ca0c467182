"""Column type inference and cell parsing, shared by uploads, DataFrames and predictions."""
