"""The lanes' batches in torch's order: each lane in turn, less those that have ended."""

import warnings
from collections import deque
from collections.abc import Generator, Sequence

from seekloader.loading.streams.lane import Packet
from seekloader.loading.streams.marks import Mark


class Turns:
    def __init__(
        self, packets: Generator[Packet, None, None], marks: Sequence[Mark], in_order: bool
    ) -> None:
        self.marks = list(marks)
        """Each lane's place after the packets that have been taken."""
        self._packets, self._in_order = packets, in_order
        self._waiting: list[deque[Packet]] = [deque() for _ in marks]
        self._running = [lane for lane, mark in enumerate(marks) if mark.sequel is None]
        self._error: Exception | None = None

    def take(self) -> Packet | None:
        while self._running:
            lane = self._whose_turn()
            while not self._waiting[lane]:
                self._receive()
                lane = lane if self._in_order else self._whose_turn()
            packet = self._waiting[lane].popleft()
            self._note(packet)
            if packet.positions:
                return packet
        return None

    def more(self) -> bool:
        """Whether `take` has another packet, or an error to raise."""
        try:
            while self._running:
                # A lane says when it has ended, so only one that has not begun is in doubt.
                lane = self._running[0]
                for other in self._running:
                    if self.marks[other].batches:
                        return True
                while not self._waiting[lane]:
                    self._receive()
                if self._waiting[lane][0].positions:
                    return True
                self._note(self._waiting[lane].popleft())
        except Exception as error:
            self._error = error
            return True
        return False

    def close(self) -> None:
        self._packets.close()

    def _whose_turn(self) -> int:
        running = self._running
        if len(running) == 1:
            return running[0]
        if not self._in_order:
            return max(running, key=lambda lane: len(self._waiting[lane]))
        return min(running, key=lambda lane: self.marks[lane].batches)

    def _receive(self) -> None:
        if self._error is not None:
            raise self._error
        packet = next(self._packets, None)
        if packet is None:
            raise RuntimeError("A worker's stream stopped without reaching its end.")
        self._waiting[packet.lane].append(packet)
        for note in packet.notes:
            warnings.warn(note, stacklevel=2)

    def _note(self, packet: Packet) -> None:
        lane, mark = packet.lane, packet.mark
        if mark.sequel is not None:
            self._running.remove(lane)
        elif mark.own is None and (earlier := self.marks[lane].own) is not None:
            mark = mark._replace(own=earlier)
        self.marks[lane] = mark
