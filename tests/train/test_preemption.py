import signal

import pytest

from scale_bema.train.preemption import StopSignals


@pytest.mark.parametrize(("before", "stops"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_closed_terminal_stops_the_run_unless_it_is_under_nohup(before, stops):
    original = signal.signal(signal.SIGHUP, before)
    try:
        with StopSignals() as signals:
            signal.raise_signal(signal.SIGHUP)
        assert (signals.received, signal.getsignal(signal.SIGHUP)) == (stops, before)
    finally:
        signal.signal(signal.SIGHUP, original)
