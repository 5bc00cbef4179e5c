"""A subscription as a sign of life: Redis counts it no more once its process is killed."""

from celery_dlock.stores.redis.client import Client
from celery_dlock.stores.redis.server import Server
from celery_dlock.stores.redis.subscription import Subscription


class Presence:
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
        connection = self._client.on(layout.space(name), Server.subscribe, layout.channel(name))
        self._shown = (name, Subscription(connection))

    def of(self, name: str) -> bool:
        layout = self._client.layout
        question = ("PUBLISH", layout.channel(name), "?")
        return bool(self._client.on(layout.space(name), Server.command, *question))
