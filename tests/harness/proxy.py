"""A loopback proxy that stalls, cuts and loses what goes through it."""

import re
import socket
import threading
import time
from contextlib import suppress

from harness.processes import free_port


class Proxy:
    def __init__(self, target_port, delay=0):
        self._delay = delay
        self.port = free_port()
        self.replies_lost = self.requests_lost = 0
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=512)
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = self.is_holding_data = False
        self._marker = self._swallowed = None
        self._doomed, self._muted = set(), set()
        self._muting = False
        self._rewrites = []
        threading.Thread(target=self._accept, daemon=True).start()

    def route(self, url):
        return url.replace(f":{self._target[1]}", f":{self.port}")

    def stall(self):
        """Connections stay open, and nothing moves until `heal`."""
        self._flowing.clear()

    def cut(self):
        """Connections are closed, new ones too, until `heal`."""
        self._refusing = True
        self.drop()

    def mute(self):
        """The present connections carry nothing ever again, and neither end is told."""
        self._muted |= self._sockets

    def mute_new(self):
        """So it is with the connections that are made from now until `heal`."""
        self._refusing, self._muting = False, True

    def rewrite_replies(self, pattern, replacement):
        """To pass for another kind of server."""
        self._rewrites.append((re.compile(pattern, re.DOTALL), replacement))

    def heal(self):
        self._refusing = self._muting = False
        self._flowing.set()

    def drop(self):
        """Close the present connections."""
        _shut(*self._sockets.copy())

    def lose_reply_to(self, marker, then_cut=False):
        """The next request with these bytes gets through, and its connection dies unanswered."""
        self._marker, self._then_cut = marker, then_cut

    def swallow_request_with(self, marker, then_cut=False):
        """The next request with these bytes is not passed on, and its connection dies."""
        self._swallowed, self._then_cut = marker, then_cut

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self._refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._sockets |= {client, server}
                if self._muting:
                    self._muted |= {client, server}
                for pair in (client, server, True), (server, client, False):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(65536):
                if source in self._muted:
                    continue
                for pattern, replacement in () if is_request else self._rewrites:
                    data = pattern.sub(replacement, data)
                self.is_holding_data = not self._flowing.is_set()
                self._flowing.wait()
                if source in self._doomed:
                    self.replies_lost += 1
                    if self._then_cut:
                        self.cut()
                    break
                if is_request and self._swallowed and self._swallowed in data:
                    self._swallowed = None
                    self.requests_lost += 1
                    if self._then_cut:
                        self.cut()
                    break
                if is_request and self._marker and self._marker in data:
                    self._marker = None
                    self._doomed.add(sink)
                if self._delay:
                    time.sleep(self._delay)
                sink.sendall(data)
        self._flowing.wait()
        _shut(source, sink)
        self._sockets.discard(source)
        source.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.heal()
        self.drop()


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
