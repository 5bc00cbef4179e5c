"""What runs in a worker's main process: admission, waiting, and looking after the children."""
