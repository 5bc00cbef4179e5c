"""Holding keys and waiting for them, on any store. This layer knows nothing of Celery's tasks."""
