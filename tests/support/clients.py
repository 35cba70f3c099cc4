"""Clients on raw sockets, for all the ways of leaving that no HTTP library offers."""

import ctypes
import json
import socket
import struct
from collections import defaultdict

import h2.connection
import h2.events
import trio

WAYS_TO_LEAVE = ["fin", "rst", "half-close", "h2-reset"]


def http1_request(path, body):
    data = json.dumps(body).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data


async def connect(port, receive_buffer=None):
    raw = trio.socket.socket()
    if receive_buffer:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    await raw.connect(("127.0.0.1", port))
    return trio.SocketStream(raw)


async def read_until(stream, marker, count=1):
    received = b""
    with trio.fail_after(20):
        while received.count(marker) < count:
            data = await stream.receive_some()
            assert data, f"closed after {received!r}"
            received += data
    return received


def vanish(stream):
    """Drop every packet from now on, as a pulled cable does: a socket filter that accepts nothing."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    so_attach_filter = 26
    stream.setsockopt(socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(program)))


class Http2:
    """Cleartext HTTP/2 with prior knowledge."""

    def __init__(self, stream):
        self.stream = stream
        self.connection = h2.connection.H2Connection()
        self.connection.initiate_connection()
        self.statuses = {}
        self.bodies = defaultdict(bytes)
        self.ended = set()
        self.was_reset = set()
        self.starved = set()  # streams that get no more flow-control window

    async def flush(self):
        await self.stream.send_all(self.connection.data_to_send())

    async def begin(self, path, method="POST"):
        stream_id = self.connection.get_next_available_stream_id()
        headers = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
        headers["content-type"] = "application/json"
        self.connection.send_headers(stream_id, list(headers.items()), end_stream=method == "GET")
        await self.flush()
        return stream_id

    async def post(self, path, body):
        stream_id = await self.begin(path)
        await self.send_body(stream_id, json.dumps(body).encode())
        return stream_id

    async def send_body(self, stream_id, data):
        for start in range(0, len(data), 16000):
            await self.read_until(lambda: self.connection.local_flow_control_window(stream_id) >= 16000)
            self.connection.send_data(stream_id, data[start : start + 16000])
            await self.flush()
        self.connection.end_stream(stream_id)
        await self.flush()

    async def reset(self, stream_id):
        self.connection.reset_stream(stream_id)
        await self.flush()

    async def answer(self, stream_id):
        await self.read_until(lambda: stream_id in self.ended)
        return self.statuses[stream_id], self.bodies[stream_id].decode()

    async def read_until(self, condition):
        with trio.fail_after(20):
            while not condition():
                data = await self.stream.receive_some()
                assert data, "the server closed the connection"
                for event in self.connection.receive_data(data):
                    self._note(event)
                await self.flush()

    def _note(self, event):
        if isinstance(event, h2.events.ResponseReceived):
            self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
        elif isinstance(event, h2.events.DataReceived):
            self.bodies[event.stream_id] += event.data
            if event.stream_id not in self.starved:
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif event.flow_controlled_length:
                self.connection.increment_flow_control_window(event.flow_controlled_length)
        elif isinstance(event, h2.events.StreamEnded):
            self.ended.add(event.stream_id)
        elif isinstance(event, h2.events.StreamReset):
            self.was_reset.add(event.stream_id)


class Leaver:
    """Sends one request, and later leaves in the given way. Only `close` releases the socket."""

    @classmethod
    async def send(cls, port, way, path, body):
        self = cls()
        self._way, self._stream = way, await connect(port)
        if way == "h2-reset":
            self._http2 = Http2(self._stream)
            self._stream_id = await self._http2.post(path, body)
        else:
            await self._stream.send_all(http1_request(path, body))
        return self

    async def leave(self):
        if self._way == "h2-reset":
            await self._http2.reset(self._stream_id)
        elif self._way == "half-close":
            await self._stream.send_eof()
        elif self._way == "rst":
            self._stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await self.close()
        else:
            # Closing with data unread would send a reset.
            while self._stream.socket.is_readable() and await self._stream.receive_some():
                pass
            await self.close()

    async def close(self):
        await self._stream.aclose()
