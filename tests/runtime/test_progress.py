from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from nearvote.runtime import reporting, run_parts, step


def recording(heard):
    @contextmanager
    def reporter(description, total):
        heard.append((description, total))
        try:
            yield heard.append
        finally:
            heard.append("end")

    return reporting(reporter)


def one_step(description):
    with step(description) as advance:
        advance(1)


def test_without_a_reporter_nothing_is_shown(capfd):
    one_step("Reading")
    assert capfd.readouterr() == ("", "")


def test_a_reporter_hears_every_thread_that_advances_a_step():
    heard = []
    with recording(heard), step("Encoding", 10) as advance:
        run_parts(lambda part: advance(part.stop - part.start), 10, 3, 2)
    assert (heard[0], sorted(heard[1:-1]), heard[-1]) == (("Encoding", 10), [1, 3, 3, 3], "end")


def test_a_failure_ends_the_step_and_puts_the_outer_reporter_back():
    outer, inner = [], []
    with recording(outer):
        with pytest.raises(KeyError), recording(inner), step("Failing"):
            raise KeyError
        one_step("Going on")
    one_step("Unheard")
    assert inner == [("Failing", None), "end"]
    assert outer == [("Going on", None), 1, "end"]


def test_another_threads_steps_are_its_own():
    heard = []
    with recording(heard), ThreadPoolExecutor(1) as pool:
        pool.submit(one_step, "Elsewhere").result()
    assert heard == []
