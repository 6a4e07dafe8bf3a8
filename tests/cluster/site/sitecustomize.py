"""Python imports this first in each process of a test's cluster. It notes every host that a socket is about to use,
and stops the call unless that is the loopback address."""

import os
import sys

POSITIONS = {
    "socket.bind": 1,
    "socket.connect": 1,
    "socket.sendmsg": 1,
    "socket.sendto": 1,
    "socket.getaddrinfo": 0,
    "socket.gethostbyaddr": 0,
    "socket.gethostbyname": 0,
    "socket.getnameinfo": 0,
}
"""Of the address among each event's arguments."""


def allow_only_loopback(event, arguments):
    if event not in POSITIONS:
        return
    address = arguments[POSITIONS[event]]
    if address is None and event == "socket.sendmsg":  # The socket is connected, so its peer has been checked.
        return
    host = address[0] if isinstance(address, tuple) else address
    with open(os.environ["HOSTS_LOG"], "a", encoding="utf-8") as log:
        log.write(f"{os.getpid()} {host}\n")
    if host != "127.0.0.1":
        raise RuntimeError(f"{event} to {address!r} was stopped")  # Dask would swallow an OSError.


sys.addaudithook(allow_only_loopback)
