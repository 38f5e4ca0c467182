"""HTTP over raw sockets, so that client overhead does not hide differences between servers."""

import json
import re
import selectors
import socket
import time

_CONTENT_LENGTH = re.compile(rb"(?i)content-length: (\d+)")


class RawRequest:
    """A POST to a loopback port, sent on a keep-alive connection. A dict `body` is sent as JSON."""

    def __init__(self, port, path, body, key=""):
        content_type = "application/json" if isinstance(body, dict) else "application/octet-stream"
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {key}\r\n"
            f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self.port, self.payload = port, headers.encode() + body
        self._connection, self._last_used_time = None, 0.0

    def __call__(self):
        if time.monotonic() - self._last_used_time > 4:  # The server may have closed it.
            self._connection = self.connect()
        self._connection.sendall(self.payload)
        read_response(self._connection)
        self._last_used_time = time.monotonic()

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def is_server_ready(self):
        try:
            self()
        except ConnectionError:
            return False
        return True


def read_response(connection):
    """Read one response to its end, and assert a 2xx status."""
    prefix = b""
    while b"\r\n\r\n" not in prefix:
        prefix += _receive_chunk(connection, 2**16)
    headers, _, body = prefix.partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 2"), prefix[:1000]
    remaining_bytes = int(_CONTENT_LENGTH.search(headers)[1]) - len(body)
    while remaining_bytes:
        remaining_bytes -= len(_receive_chunk(connection, min(remaining_bytes, 2**20)))


def _receive_chunk(connection, size):
    if chunk := connection.recv(size):
        return chunk
    raise ConnectionResetError


def measure_throughput(request, connection_count, seconds):
    """Return responses per second, with one request always in flight on each connection."""
    with selectors.DefaultSelector() as selector:
        for connection in [request.connect() for _ in range(connection_count)]:
            selector.register(connection, selectors.EVENT_READ)
            connection.sendall(request.payload)
        start_time, response_count = time.perf_counter(), 0
        while selector.get_map():
            for ready, _ in selector.select():
                read_response(ready.fileobj)
                response_count += 1
                if time.perf_counter() - start_time < seconds:
                    ready.fileobj.sendall(request.payload)
                else:
                    selector.unregister(ready.fileobj).fileobj.close()
    return response_count / (time.perf_counter() - start_time)
