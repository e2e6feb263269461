import threading
from contextlib import contextmanager

import pytest

from modelops.base.progress import display, meanwhile, track


def test_work_done_meanwhile_overlaps_the_block_and_shows_its_progress():
    shown, both = [], threading.Barrier(2, timeout=60)

    @contextmanager
    def show(label, total, unit):
        yield lambda amount: shown.append((label, amount))

    def work():
        both.wait()
        with track("Hashing", 3) as advance:
            advance(3)

    token = display.set(show)
    try:
        with meanwhile(work):
            both.wait()
    finally:
        display.reset(token)
    assert shown == [("Hashing", 3)]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failing_block_stops_the_work(error):
    finished = []

    def work():
        with track("Hashing", 6000) as advance:
            for _ in range(6000):
                threading.Event().wait(0.01)
                advance(1)
        finished.append(True)

    with pytest.raises(error), meanwhile(work):
        raise error
    assert not finished


def test_the_works_own_error_is_raised():
    with pytest.raises(ZeroDivisionError), meanwhile(lambda: 1 / 0):
        pass
