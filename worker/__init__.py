"""The Celery worker. It never imports torch: training happens in a child process."""

EXIT_CANNOT_START = 3
"""The exit status of a worker that would fail again if it were restarted."""
