"""A private line between the main process and one worker.

A queue's lock is shared, so a worker that is killed while it holds the lock silences all the
others. A line has no lock, and the main process never blocks on it, not even in mid-message.
"""

import os
import select
import socket
import weakref
from collections import deque
from multiprocessing.connection import wait
from typing import Any

_HEADER = 8
_CHUNK, _MOST_FILES = 2**16, 253
_PASSES_FILES = hasattr(socket, "send_fds")
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Messages and file descriptors. Raises EOFError once the other end has gone."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        self.socket = end
        end.setblocking(blocking)
        self.unsent = bytearray()
        self.broken = False
        self._unread = bytearray()
        self._attached: list[int] = []
        self._arrived: deque[int] = deque()
        _open_channels.add(self)

    def attach(self, descriptor: int) -> None:
        """Send a file descriptor with the next message."""
        self._attached.append(os.dup(descriptor))

    def detach(self, _: object = None) -> int:
        """The next file descriptor that has arrived. The caller closes it."""
        if not self._arrived:
            raise OSError(
                "A worker's shared memory could not be received, because this process has too "
                "many open files. Raise the limit, with `ulimit -n`."
            )
        return self._arrived.popleft()

    def send(self, message: bytes) -> None:
        self.unsent += len(message).to_bytes(_HEADER, "little")
        self.unsent += message
        self.flush()

    def flush(self) -> None:
        """Send what the line will take now, or all if it is a blocking one."""
        try:
            if self._attached:
                del self.unsent[: socket.send_fds(self.socket, [self.unsent], self._attached)]
                while self._attached:
                    os.close(self._attached.pop())
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _QUIET)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.broken = True
            self.unsent.clear()  # `receive` reports the end, after what is still to be read.

    def receive(self) -> list[bytearray]:
        """Read once, and return the messages that are then complete."""
        try:
            if _PASSES_FILES:
                data, descriptors, _, _ = socket.recv_fds(self.socket, _CHUNK, _MOST_FILES)
                self._arrived.extend(descriptors)
            else:
                data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER], "little")):
            messages.append(unread[_HEADER:end])
            del unread[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
        while self._arrived:
            os.close(self._arrived.pop())


def readable(ends: list[Any], timeout: float) -> list[Any]:
    """Those of `ends` that have news, after up to `timeout` seconds for any."""
    if not hasattr(select, "poll"):
        return wait(ends, timeout)
    poll, by_number = select.poll(), {end.fileno(): end for end in ends}  # `wait` takes far longer.
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll(1000 * timeout)]


_open_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked process that kept these ends open would hide the death of their owner."""
    for channel in list(_open_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
