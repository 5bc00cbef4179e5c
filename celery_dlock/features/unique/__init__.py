"""Unique sends."""
