"""What runs in a worker: admission in its main process, and bidding in its pool."""
