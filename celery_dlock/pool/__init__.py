"""What runs where the tasks run: in a prefork child, a thread or a greenlet of the pool."""
