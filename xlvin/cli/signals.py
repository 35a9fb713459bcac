"""Record SIGINT, SIGTERM and SIGHUP as stop requests, so that training can save a checkpoint before it exits."""

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

INTERRUPT_NOTICE = b"\nStopping after the current env step or world-model fit. Press Ctrl-C again to quit now.\n"
STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


class StopSignals:
    """The stop signals that the process has received.

    :param wakeup_socket: The non-blocking socket to which the interpreter writes the number of each signal.
    """

    def __init__(self, wakeup_socket: socket.socket) -> None:
        self.received: list[int] = []  # appended to by the handler, in the main thread
        self._wakeup_socket = wakeup_socket
        self._delivered: list[int] = []  # read from the socket, which needs no handler to run

    def handle_signal(self, signal_number: int, _: FrameType | None) -> None:
        """Record the signal. A second Ctrl-C raises `KeyboardInterrupt` as usual."""
        if signal_number == signal.SIGINT:
            if signal_number in self.received:
                raise KeyboardInterrupt
            with suppress(OSError):  # the same Ctrl-C may have terminated the process that reads standard error
                os.write(2, INTERRUPT_NOTICE)  # print is not reentrant
        self.received.append(signal_number)

    def get_termination_signal(self) -> int | None:
        """Return the number of the latest stop signal, or None if none has arrived.

        A single SIGINT also gives None, because the first Ctrl-C waits for the current env step to finish.
        Unlike `received`, this method works from another thread while the main thread is blocked in native code.
        """
        with suppress(BlockingIOError):
            numbers = self._wakeup_socket.recv(4096)
            self._delivered += [number for number in numbers if signal.getsignal(number) == self.handle_signal]
        return None if self._delivered in ([], [signal.SIGINT]) else self._delivered[-1]


@contextmanager
def catch_stop_signals() -> Iterator[StopSignals]:
    """Record SIGINT, SIGTERM and SIGHUP for the duration of the block. Under nohup, SIGHUP stays ignored."""
    reader, writer = socket.socketpair()
    with reader, writer, ExitStack() as cleanup_stack:
        reader.setblocking(False)
        writer.setblocking(False)
        stop_signals = StopSignals(reader)
        cleanup_stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        for signal_number in signal.Signals:
            is_ignored = signal_number.name == "SIGHUP" and signal.getsignal(signal_number) == signal.SIG_IGN
            if signal_number.name in STOP_SIGNAL_NAMES and not is_ignored:
                previous_handler = signal.signal(signal_number, stop_signals.handle_signal)
                cleanup_stack.callback(signal.signal, signal_number, previous_handler)
        # A child that the env forks must restore the handlers, or it would write its own signals to the shared socket.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=cleanup_stack.close)
        yield stop_signals
