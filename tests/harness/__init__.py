"""Real servers, real workers, and an observer outside the lock."""
