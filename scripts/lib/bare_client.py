"""The least that a Python client can do to time streams: sockets, a selector and a byte search."""

import json
import selectors
import socket
import time
from dataclasses import dataclass, field
from typing import Any

CHAT = "/v1/chat/completions"
LAST_CHUNK = b"0\r\n\r\n"


def request(path: str, body: dict[str, Any]) -> bytes:
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def connect(url: str) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", int(url.rsplit(":", 1)[1])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def round_trip(connection: socket.socket, message: bytes) -> float:
    """Seconds until a whole reply's usage has arrived."""
    began, reply = time.perf_counter(), b""
    connection.sendall(message)
    while b"total_tokens" not in reply:
        reply += connection.recv(1 << 16)
        if not reply.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the reply was {reply[:300]!r}")
    return time.perf_counter() - began


@dataclass
class Streams:
    ttfts_ms: list[float] = field(default_factory=list)
    events: int = 0


def read_streams(url: str, message: bytes, at_once: int, total: int) -> Streams:
    """A closed loop on completions streams, whose first event is a token."""
    seen, selector, started = Streams(), selectors.DefaultSelector(), at_once
    awaited: dict[socket.socket, float] = {}

    def send(connection: socket.socket) -> None:
        awaited[connection] = time.perf_counter()
        connection.sendall(message)

    for connection in [connect(url) for _ in range(at_once)]:
        selector.register(connection, selectors.EVENT_READ, connection)
        send(connection)
    while selector.get_map():
        for key, _ in selector.select():
            connection = key.data
            if not (data := connection.recv(1 << 16)):
                raise RuntimeError("a stream broke off")
            seen.events += data.count(b"data:")
            if b"data:" in data and connection in awaited:
                seen.ttfts_ms.append((time.perf_counter() - awaited.pop(connection)) * 1e3)
            if data.endswith(LAST_CHUNK) and started < total:
                started += 1
                send(connection)
            elif data.endswith(LAST_CHUNK):
                selector.unregister(connection)
                connection.close()
    return seen
