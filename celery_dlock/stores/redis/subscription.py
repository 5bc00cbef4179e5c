"""Connections that listen on channels: for turns, or to show that their process is alive."""

import redis

from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import Space
from celery_dlock.stores.redis.server import Server


class Subscription:
    def __init__(self, client: Client, space: Space, *inboxes: str, max_wait: float = 0) -> None:
        channels = map(client.layout.channel, inboxes)
        self._connection = client.on(space, Server.subscribe, *channels, max_wait=max_wait)
        self._was_pinged = False

    def receive(self, timeout: float) -> list[str] | None:
        """The ranks that were announced. None if some may be missed; it is then closed."""
        try:
            if self._connection.can_read(timeout):
                self._was_pinged = False
                kind, *_, rank = self._connection.read_response()
                # A message with no rank says that the store has lost its wait queues.
                if kind != "message" or rank:
                    return [rank] if kind == "message" else []
            # A link that has gone silent looks like a quiet one until it is asked something.
            elif not self._was_pinged:
                self._was_pinged = True
                self._connection.send_command("PING", check_health=False)
                return []
        except redis.RedisError:
            pass
        self.close()
        return None

    def drain(self) -> bool:
        """Discard what has arrived, and tell whether the subscription is still open."""
        while messages := self.receive(0):
            pass
        return messages is not None

    def close(self) -> None:
        self._connection.disconnect()
