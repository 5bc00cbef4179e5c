"""The Redis store: a lone server, Sentinel or Cluster."""
