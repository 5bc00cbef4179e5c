"""A connection that listens for turns."""

from typing import Any

import redis


class Subscription:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._was_pinged = False

    def receive(self, timeout: float) -> list[str] | None:
        """The ranks that were announced. None if some may be missed; it is then closed."""
        try:
            if self._connection.can_read(timeout):
                self._was_pinged = False
                kind, *_, rank = self._connection.read_response()
                # A message with no rank says that the store has lost its places.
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
