"""One attempt at a call, in the pool or in the caller's thread."""
