"""Passes open files between related processes, through a socket pair that has no name.

Only a process that has inherited the sending end can use it, and there is no file to delete.
"""

import _socket
import os
import socket
from array import array

Sender = _socket.socket
"""The sending end. It is no gevent socket, so any thread may use it."""


def channel() -> tuple[Sender, int]:
    """The sending end, and the descriptor of the receiving one."""
    sender, receiver = _socket.socketpair()
    return sender, receiver.detach()


def send(sender: Sender, descriptor: int) -> None:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [descriptor]))
    sender.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT)


def receive(receiver: socket.socket) -> int | None:
    """None if this process has too many open files. Raises EOFError after a shutdown."""
    data, descriptors, _, _ = socket.recv_fds(receiver, 1, 1)
    if not data:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        return descriptor
    return None
