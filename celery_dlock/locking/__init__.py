"""Holding and waiting, on any store. Nothing here knows of tasks."""
