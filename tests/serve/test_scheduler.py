"""What the scheduler promises the threads around it."""

import threading

import pytest

from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request
from blockdraft.serve.errors import ApiError
from blockdraft.serve.scheduler import Scheduler
from tests import tiny
from tests.serve.process import PATIENCE, wait_until


@pytest.fixture(scope="module")
def target():
    return tiny.target()


def finish(scheduler, request):
    (generation,) = scheduler.submit([request], lambda: None)
    wait_until(lambda: generation.progress.finish_reason)
    return generation


def test_it_is_idle_only_while_no_handler_runs(target):
    with Scheduler(Engine(target), max_queue=1) as scheduler:
        assert scheduler.idle.is_set()
        with scheduler.in_flight():
            with scheduler.in_flight(), pytest.raises(ApiError, match="queue"):
                scheduler.in_flight().__enter__()
            assert not scheduler.idle.is_set()
        assert scheduler.idle.is_set()


def test_an_engine_is_replaced_once_no_sequence_runs_and_aborts_are_not_reported(target):
    finished = []
    first = Engine(target)
    second = Engine(target)
    has_begun = threading.Event()
    may_go_on = threading.Event()

    def hold():
        has_begun.set()
        may_go_on.wait(PATIENCE)
        return False

    with Scheduler(first, 4, on_finished=finished.append) as scheduler:
        held = Request([1, 2], 20, stops=lambda _: hold())
        running, cancelled = scheduler.submit([held, Request([3], 20)], lambda: None)
        has_begun.wait(PATIENCE)
        waiting = scheduler.metrics.registry.get_sample_value("blockdraft:num_requests_waiting")
        scheduler.cancel(scheduler.submit([Request([4], 20)], lambda: None))  # in mid-step
        after = scheduler.metrics.registry.get_sample_value("blockdraft:num_requests_waiting")
        assert after == waiting + 1
        replaced = scheduler.replace_engine(lambda: second)
        scheduler.cancel([cancelled])
        may_go_on.set()
        replaced.result(PATIENCE)
        assert running.progress[:2] == (20, "length")
        assert cancelled.progress[:2] == (0, "abort")
        assert scheduler.engine is second
        assert finish(scheduler, Request([1, 2], 20)).tokens == running.tokens
    assert [each.tokens for each in finished] == [running.tokens] * 2
    assert scheduler.replace_engine(lambda: first).cancelled()


def test_no_one_waits_for_a_thread_that_has_failed(target):
    with Scheduler(Engine(target), 4) as scheduler:
        failing = Request([1], 5, stops=lambda tokens: 1 / 0)
        assert finish(scheduler, failing).progress.finish_reason == "error"
        assert scheduler.has_failed
        for call in (scheduler.check_running, lambda: finish(scheduler, Request([1], 5))):
            with pytest.raises(ApiError) as refused:
                call()
            assert refused.value.status == 503
