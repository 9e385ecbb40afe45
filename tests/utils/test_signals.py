"""Handling of termination signals."""

import signal

import pytest

from darknet_py.utils.signals import SignalInterrupt, defer_signals, get_exit_status, stop_on_signals


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGQUIT, signal.SIGXCPU])
def test_signal_raises_interrupt_and_repeat_is_ignored_during_cleanup(signal_number):
    cleaned = []
    previous = signal.signal(signal_number, signal.SIG_DFL)  # a shell's background jobs ignore SIGQUIT
    with pytest.raises(KeyboardInterrupt) as stop, stop_on_signals():
        try:
            signal.raise_signal(signal_number)
        finally:
            signal.raise_signal(signal_number)
            cleaned.append(True)
    assert signal.signal(signal_number, previous) == signal.SIG_DFL
    assert (get_exit_status(stop.value), cleaned) == (128 + signal_number, [True])


def test_deferred_signal_is_raised_when_the_block_ends():
    with pytest.raises(SignalInterrupt), stop_on_signals(), defer_signals() as received:
        signal.raise_signal(signal.SIGUSR2)
        finished = True
    assert finished and received == [signal.SIGUSR2]


def test_nohup_and_a_programs_own_handler_are_respected():
    calls = []
    handlers = {signal.SIGHUP: signal.SIG_IGN, signal.SIGUSR1: lambda signal_number, _: calls.append(signal_number)}
    previous = {signal_number: signal.signal(signal_number, handler) for signal_number, handler in handlers.items()}
    with stop_on_signals(), defer_signals() as received:
        for signal_number in handlers:
            signal.raise_signal(signal_number)
    for signal_number, handler in previous.items():
        signal.signal(signal_number, handler)
    assert (received, calls) == ([], [signal.SIGUSR1])
