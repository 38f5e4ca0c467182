"""File ingestion: from the bytes of a request to typed record batches, and back to files."""
