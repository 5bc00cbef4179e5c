"""Redlock: what a majority of independent Redis servers say."""
