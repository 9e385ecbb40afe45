"""Handle every termination signal as Ctrl-C is handled."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# A closed terminal sends SIGHUP. Job schedulers send SIGUSR1, SIGUSR2 or SIGXCPU before a time limit.
_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS: tuple[int, ...] = tuple(getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name))
_CLEAN_UP_SECONDS = 5


class SignalInterrupt(KeyboardInterrupt):
    """The KeyboardInterrupt that `stop_on_signals` raises, so that Ctrl-C cleanup code handles it too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def get_exit_status(interrupt: KeyboardInterrupt) -> int:
    """Return the status that a shell would report: 130 after Ctrl-C, 143 after SIGTERM."""
    return 128 + (interrupt.signal_number if isinstance(interrupt, SignalInterrupt) else signal.SIGINT)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Raise `SignalInterrupt` within the block for any signal that would terminate the process."""
    ignore_until = 0.0

    def raise_interrupt(signal_number: int, _: object) -> None:
        nonlocal ignore_until
        # `timeout` and shells signal both the process and its group; the second must not break the clean-up.
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + _CLEAN_UP_SECONDS
            raise SignalInterrupt(signal_number)

    with _install_handler(_list_fatal_signals(), raise_interrupt):
        yield


@contextmanager
def defer_signals(allow_second_interrupt: bool = True) -> Iterator[list[int]]:
    """Defer stop signals until the block ends, and yield the list of those received.

    The first is then raised again. With `allow_second_interrupt`, a second Ctrl-C interrupts immediately.
    """
    received: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if allow_second_interrupt and signal_number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(signal_number)

    with _install_handler(filter(_is_stop_signal, STOP_SIGNALS), record_signal):
        yield received
    if received:
        signal.raise_signal(received[0])
        raise SignalInterrupt(received[0])  # the program's own handler returned, but the work is not finished


def _list_fatal_signals() -> list[int]:
    return [signal_number for signal_number in STOP_SIGNALS if signal.getsignal(signal_number) == signal.SIG_DFL]


def _is_stop_signal(signal_number: int) -> bool:
    """Return False if the signal is ignored, as under nohup, or if the program uses it for another purpose."""
    handler = signal.getsignal(signal_number)
    if handler == signal.SIG_DFL or getattr(handler, "__module__", None) == __name__:
        return True
    return callable(handler) and signal_number in (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _install_handler(signal_numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        signal_numbers = ()
    previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in signal_numbers}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
