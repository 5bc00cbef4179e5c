"""A task's options and an app's settings."""
