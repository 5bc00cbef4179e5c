"""What runs in a worker's main process. Senders import none of it."""
