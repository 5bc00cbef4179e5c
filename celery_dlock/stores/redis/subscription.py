"""Connections that listen on channels: for turns, or to show that their process is alive."""

from collections.abc import Sequence

import redis

from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.layout import Space
from celery_dlock.stores.redis.server import Server


class Subscription:
    def __init__(
        self, client: Client, space: Space, channels: Sequence[str], max_wait: float = 0
    ) -> None:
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

    def close(self) -> None:
        self._connection.disconnect()


class Presence:
    """A subscription as a sign of life: Redis stops counting it once its process is killed."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._shown: tuple[str, Subscription] | None = None

    def show(self, name: str) -> None:
        shown, self._shown = self._shown, None
        if shown and shown[0] == name:
            while questions := shown[1].receive(0):
                pass
            if questions is not None:
                self._shown = shown
                return
        elif shown:
            shown[1].close()
        layout = self._client.layout
        self._shown = (name, Subscription(self._client, layout.space(name), [layout.channel(name)]))

    def of(self, name: str) -> bool:
        layout = self._client.layout
        question = ("PUBLISH", layout.channel(name), "?")
        return bool(self._client.on(layout.space(name), Server.command, *question))
