"""Real servers, workers and clients for the tests."""
