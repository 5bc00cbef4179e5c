"""The private names of Celery, kombu, billiard and kazoo, and what differs between brokers."""
