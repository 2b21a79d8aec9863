"""Names that follow DNS. The resolver is a stand-in."""

import socket
import threading
from queue import Queue

import pytest

from spectre_runtime.link.transport.discovery import Discovery, is_name, resolve

NAME = "tcp://pool.test:7"


@pytest.mark.parametrize(
    ("endpoint", "named"),
    [(NAME, True), ("tcp://127.0.0.1:7", False), ("tcp://[::1]:7", False), ("ipc:///a:7", False)],
)
def test_only_a_host_name_makes_a_pool(endpoint, named):
    assert is_name(endpoint) == named


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["127.0.0.3", "::1", "127.0.0.2", "127.0.0.3"], ["127.0.0.2", "127.0.0.3"]),
        (["::1"], ["[::1]"]),
    ],
)
def test_each_host_counts_once(monkeypatch, hosts, expected):
    records = [(socket.AF_INET6 if ":" in h else socket.AF_INET, 0, 0, "", (h, 7)) for h in hosts]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
    assert resolve(NAME) == tuple(f"tcp://{host}:7" for host in expected)


class Resolver:
    def __init__(self):
        self.answers, self.asked = Queue(), threading.Semaphore(0)

    def __call__(self, name):
        self.asked.release()
        answer = self.answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def answer(self, answer):
        """Returns once the next question shows that this answer has been acted on."""
        self.answers.put(answer)
        assert self.asked.acquire(timeout=10)


def test_a_pool_follows_its_name_and_outlasts_a_failing_resolver():
    resolver = Resolver()
    discovery = Discovery([NAME, "ipc:///a"], resolver, every_s=0)
    assert resolver.asked.acquire(timeout=10)
    assert discovery.current == {NAME: (), "ipc:///a": ("ipc:///a",)}  # while the resolver hangs
    failure = socket.gaierror(socket.EAI_AGAIN, "try again")
    for answer, members in [
        (("a",), ("a",)),
        (("a", "b"), ("a", "b")),
        *[(failure, ("a", "b"))] * 5,
        (("b",), ("b",)),
        *[((), ("b",))] * 2,
        ((), ()),
        (("c",), ("c",)),
    ]:
        resolver.answer(answer)
        assert discovery.current[NAME] == members
    unchanged = discovery.current
    resolver.answer(("c",))
    assert discovery.current is unchanged  # which is all that a round looks at


def test_a_late_answer_does_not_bring_a_detached_name_back():
    resolver, others = Resolver(), set(threading.enumerate())
    discovery = Discovery([NAME], resolver, every_s=0)
    assert resolver.asked.acquire(timeout=10)
    (thread,) = set(threading.enumerate()) - others
    discovery.remove(NAME)
    resolver.answers.put(("a",))
    thread.join(10)
    assert (thread.is_alive(), discovery.current) == (False, {})
