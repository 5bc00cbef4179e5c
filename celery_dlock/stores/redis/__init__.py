"""The Redis store: a lone server, Sentinel or Cluster."""

BORROWED_PREFIX = "borrowed_prefix"
"""An option: the prefix that the app would have without its `dlock_url`."""
