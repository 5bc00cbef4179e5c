"""A ZooKeeper ensemble whose followers reach their leader through a proxy."""

import socket
from contextlib import suppress

from harness.clusters import Ensemble, Group, Member
from harness.processes import free_port
from harness.proxy import Proxy


class PeerLink(Proxy):
    def reset_callers(self):
        """Those who connected see their connections end. The target hears nothing until `heal`."""
        self.stall()
        self._refusing = True
        for each in self._sockets.copy():
            with suppress(OSError):
                if each.getsockname()[1] == self.port:
                    each.shutdown(socket.SHUT_RDWR)


class ProxiedEnsemble(Ensemble):
    def __init__(self, folder, **settings):
        ports, elections = ([free_port() for _ in range(3)] for _ in range(2))
        self._links = [PeerLink(port) for port in ports]
        members = []
        for me in range(3):
            routes = [ports[n] if n == me else self._links[n].port for n in range(3)]
            peers = {f"server.{n}": f"127.0.0.1:{routes[n]}:{elections[n]}" for n in range(3)}
            members.append(Member(folder, me, **settings, **peers))
        Group.__init__(self, members, url_of(members))

    @property
    def followers(self):
        leader = self.leader
        return [member for member in self.members if member is not leader]

    def isolate(self, leader):
        """The followers elect another at once, and it leads on for `syncLimit` ticks."""
        self._links[self.members.index(leader)].reset_callers()

    def heal(self):
        for link in self._links:
            link.heal()
        super().heal()

    def __exit__(self, *_):
        super().__exit__()
        for link in self._links:
            link.__exit__()


def url_of(members):
    return "zookeeper://" + ",".join(f"127.0.0.1:{member.port}" for member in members)
