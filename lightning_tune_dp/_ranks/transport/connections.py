"""A TCP connection between rank 0 and one other rank, for the length of a call."""

import hmac
import os
import pickle
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

ALIGNMENT = 64
_LENGTH = struct.Struct("!Q")
_GREETING = struct.Struct("!32sIB")
_GREETING_SECONDS = 5
_open_sockets: WeakSet[socket.socket] = WeakSet()


class ConnectionClosedError(ConnectionError):
    """The rank at the other end has left the call."""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(None)
        _open_sockets.add(sock)
        self._socket = sock
        self._on_silence: Callable[[float], None] = lambda waited: None

    def fileno(self) -> int:
        return self._socket.fileno()

    def on_silence(self, seconds: float, action: Callable[[float], None]) -> None:
        """Whenever the other end has been silent for so much longer, call `action` with the wait, which goes on."""
        self._socket.settimeout(seconds)
        self._on_silence = action

    def send(self, data: Any) -> None:
        header = _LENGTH.pack(len(data))
        for piece in [header + bytes(data)] if len(data) < 2**16 else [header, data]:
            self._transfer(self._socket.send, piece)

    def receive(self) -> bytearray:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def send_object(self, value: Any) -> None:
        """Buffers in it go straight from their memory, and arrive in memory that tensors can keep."""
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        self.send(struct.pack(f"!{len(views) + 1}Q", len(views), *map(len, views)) + body)
        for view in views:
            self._transfer(self._socket.send, view)

    def receive_object(self) -> Any:
        message = memoryview(self.receive())
        (count,) = _LENGTH.unpack_from(message)
        buffers = [_aligned(size) for size in struct.unpack_from(f"!{count}Q", message, _LENGTH.size)]
        for buffer in buffers:
            self._transfer(self._socket.recv_into, buffer)
        return pickle.loads(message[_LENGTH.size * (count + 1) :], buffers=buffers)

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self._transfer(self._socket.recv_into, buffer)
        return buffer

    def _transfer(self, move: Callable[[memoryview], int], buffer: Any) -> None:
        with memoryview(buffer) as view:
            done, waited = 0, 0.0
            while done < len(view):
                try:
                    moved = move(view[done:])
                except OSError as error:
                    if isinstance(error, TimeoutError) and error.errno is None:
                        self._on_silence(waited := waited + (self._socket.gettimeout() or 0))
                        continue
                    moved = 0
                if not moved:
                    raise ConnectionClosedError("another rank has left the call")
                done, waited = done + moved, 0.0

    def hang_up(self) -> None:
        """Wakes both ends. Any thread may call it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()


def _aligned(size: int) -> Any:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes
    """Travels through Ray. Nothing is unpickled from a connection that has not shown it."""

    def dial(self, rank: int, purpose: int) -> Connection:
        sock = socket.create_connection((self.host, self.port))
        sock.sendall(_GREETING.pack(self.secret, rank, purpose))
        return Connection(sock)


def listen(host: str) -> socket.socket:
    """Port 0, because looking for a free port and then binding it races with other trials."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


class Listener:
    def __init__(self, host: str) -> None:
        self._socket = listen(host)
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(32))

    def accept(self, seconds: float) -> tuple[int, int, Connection] | None:
        """The rank, purpose and connection of the next caller, or None if no rank called in time."""
        self._socket.settimeout(seconds)
        try:
            sock, _ = self._socket.accept()
        except TimeoutError:
            return None
        sock.settimeout(_GREETING_SECONDS)
        with suppress(OSError, struct.error):
            secret, rank, purpose = _GREETING.unpack(sock.recv(_GREETING.size, socket.MSG_WAITALL))
            if hmac.compare_digest(secret, self.address.secret):
                return rank, purpose, Connection(sock)
        sock.close()
        return None

    def close(self) -> None:
        self._socket.close()


def _close_inherited() -> None:
    """A forked loader worker that kept a connection open would hide the death of its rank."""
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)
