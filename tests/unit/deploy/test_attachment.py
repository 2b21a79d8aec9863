"""Attach and detach on real sockets, with the real membership and made-up models."""

import json
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
import zmq

from benchmarks.simulation.hardware import cpu_pair
from benchmarks.simulation.language import VOCABULARY, plain_answer
from spectre_runtime.deploy.fleet import attachment
from spectre_runtime.deploy.fleet.drafter_check import Sample
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.transport import reachability
from spectre_runtime.link.transport.discovery import Discovery
from spectre_runtime.link.transport.sockets import TargetSockets
from spectre_runtime.spec.assembly import TargetRounds, build_membership
from spectre_runtime.spec.report import snapshot
from spectre_runtime.telemetry.attachment import DrafterAddress
from spectre_runtime.telemetry.snapshot import Target
from spectre_runtime.tuning import Tuning
from tests.servers.harness import eventually, free_port
from tests.socket_drafter import socket_drafter

SECRET = "a secret that only this test uses"
PROMPTS = [[number, 7, 9, 11, 13, 15] for number in range(4)]


class IdleTarget:
    """Its scheduler takes a turn whenever its console is asked."""

    def __init__(self, secret=None):
        made_up = cpu_pair(Tuning(), drafts=False)
        self.spec, self.link = made_up.spec, TargetSockets([], secret)
        self.rounds = TargetRounds(self.spec, made_up.capabilities, self.link, self.link.now)
        self.membership = build_membership(
            self.spec, made_up.capabilities, self.rounds, Discovery([]), self.link
        )
        self.is_paused = False
        samples = [Sample(prompt, plain_answer(prompt, 200)) for prompt in PROMPTS]
        self.running = attachment.RunningTarget(
            self.spec, secret, VOCABULARY, self._ask, lambda: samples
        )

    def attach(self, address, api_key=None):
        return attachment.attach(self.running, DrafterAddress(address, api_key))

    def detach(self, address):
        return attachment.detach(self.running, DrafterAddress(address))

    def status(self):
        if not self.is_paused:
            self.membership.apply()
            self.rounds.drafters.exchange(idle=True)
        return snapshot(self.rounds, Target(model="made up"))

    def close(self):
        self.link.close()

    def _ask(self, topic, body):
        if topic == "status":
            return msgspec.json.encode(self.status())
        return self.membership.answer(topic, body)


@pytest.fixture
def target():
    with closing(IdleTarget()) as idle:
        yield idle


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{free_port()}"


@contextmanager
def status_server(body, key=None):
    """Gives its URL, and the keys that it has been sent."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["Authorization"])
            is_allowed = key is None or keys[-1] == f"Bearer {key}"
            self.send_response(200 if is_allowed else 401)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()


def refusal(call, *arguments):
    with pytest.raises(UsageError) as raised:
        call(*arguments)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("kind", ["tcp", "tcp with a secret", "ipc"])
def test_a_drafter_is_measured_added_and_removed(kind, address):
    secret = SECRET if "secret" in kind else None
    with ExitStack() as stack:
        if kind == "ipc":
            address = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/link"
        target = stack.enter_context(closing(IdleTarget(secret)))
        drafter = stack.enter_context(socket_drafter(address, secret, agreement=0.6))
        measured = target.attach(address).measured
        assert measured.agreement == pytest.approx(0.6, abs=0.07)
        assert measured.accept_length == pytest.approx(1 + 0.6 + 0.6**2 + 0.6**3, abs=0.25)
        assert measured.t_draft_ms == pytest.approx(2) and {1, 3} <= set(measured.draft_ms)

        status = target.status()
        assert (status.state, status.endpoints) == ("ready", [address])
        assert [each.connected for each in status.drafters] == [True]
        assert status.speculation.accept_length == measured.accept_length
        assert status.speculation.r_star is not None
        eventually(lambda: len(drafter.peers) == 1, "the check has parted", 10)
        assert target.attach(address).was_attached

        assert target.detach(address).endpoint == address
        assert (target.status().state, target.status().drafters) == ("ready", [])
        eventually(lambda: not drafter.peers, "the target has parted", 10)


def test_a_target_too_busy_for_the_samples_still_gets_the_steps_timed(target, address):
    target.running = replace(target.running, samples=lambda: [Sample(p, []) for p in PROMPTS])
    with socket_drafter(address):
        measured = target.attach(address).measured
    assert (measured.t_draft_ms, measured.accept_length) == (pytest.approx(2), None)


@pytest.mark.parametrize(
    ("ours", "drafter", "cause"),
    [
        (SECRET, {"secret": "another secret"}, "has another link secret"),
        (SECRET, {}, "the target has a link secret, and the drafter has none"),
        (None, {"secret": SECRET}, "the drafter has a link secret, and the target has none"),
        (None, {"tokenizer": "another"}, "has another tokenizer"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_its_fault(address, ours, drafter, cause):
    with closing(IdleTarget(ours)) as target, socket_drafter(address, **drafter):
        assert cause in refusal(target.attach, address)
        assert target.status().endpoints == []


@pytest.mark.parametrize(("ahead", "older"), [(-1, "drafter"), (1, "target")])
def test_a_drafter_of_another_release_is_refused_with_the_side_to_upgrade(
    target, address, ahead, older
):
    def refuse_in_its_own_version():
        if drafter.poll(20_000):
            sender, _ = drafter.recv_multipart()
            drafter.send_multipart([sender, wire.frame(b"unreadable here", wire.VERSION + ahead)])

    with zmq.Context.instance().socket(zmq.ROUTER) as drafter, ThreadPoolExecutor() as pool:
        drafter.bind(address)
        answering = pool.submit(refuse_in_its_own_version)
        assert refusal(target.attach, address).endswith(f"Upgrade spectre on the {older}.")
        answering.result()
    assert target.status().endpoints == []


def test_a_drafter_that_is_stopping_is_refused(target, address):
    with socket_drafter(address) as drafter:
        drafter.drain()
        assert "is stopping" in refusal(target.attach, address)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "drafter",
            "tcp://*:30100",
            "tcp://[:]:1",
            "ipc://@x",
            "ipc:///a\0b",
            "udp://a:1",
            "a\nb",
        ),
        *(
            "http://",
            "http://[",
            "http://a.test:99999",
            "http://user:key@a.test",
            "http://a.test/?x",
        ),
    ],
)
def test_a_malformed_address_is_refused(target, text):
    assert "is no drafter's address" in refusal(target.attach, text)
    assert "is no drafter's address" in refusal(target.detach, text)


def test_a_port_with_no_link_is_named_as_such(target, monkeypatch):
    monkeypatch.setattr(reachability, "TIMEOUT_S", 0.2)
    with socket.socket() as unlistening, status_server({}) as (url, asked):
        unlistening.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unlistening.getsockname()[1]}"
        assert "Nothing listens at" in refusal(target.attach, closed)
        assert "No answer from" in refusal(target.attach, f"http://{closed}")
        assert "write it as http://" in refusal(target.attach, url.removeprefix("http://"))
        assert asked == []


@pytest.mark.parametrize("remote", ["tcp://drafter.test:30100", "http://drafter.test:30001"])
def test_without_a_secret_nothing_beyond_loopback_is_even_looked_up(target, remote, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was looked up"))
    assert "unencrypted" in refusal(target.attach, remote)


def test_a_url_leads_to_its_link_and_is_remembered_for_detaching(target, address):
    status = {"role": "drafter", "link": address.replace("127.0.0.1", "0.0.0.0")}
    with socket_drafter(address), status_server(status, key="its key") as (url, keys):
        assert "--drafter-api-key" in refusal(target.attach, url, "another key")
        assert target.attach(f"{url}/v1", "its key").endpoint == address
    assert keys == [None, "Bearer another key", None, "Bearer its key"]
    assert target.status().drafters[0].url == url
    assert target.detach(url).endpoint == address


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"role": "target"}, "is a target"),
        (b"<html>", "gives no drafter's status"),
        ({"role": "drafter", "link": "what"}, "cannot be 'what'"),
    ],
)
def test_a_url_of_something_else_is_refused(target, body, cause):
    with status_server(body) as (url, _):
        assert cause in refusal(target.attach, url)


def test_a_name_is_attached_and_detached_as_a_whole(monkeypatch):
    port, hosts = free_port(), ["127.0.0.2", "127.0.0.3"]
    look_up = socket.getaddrinfo

    def stand_in(host, *rest, **options):
        if host == "nowhere.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        found = hosts if host == "pool.test" else [host]
        return [record for each in found for record in look_up(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", stand_in)
    name, (absent, member) = f"tcp://pool.test:{port}", (f"tcp://{h}:{port}" for h in hosts)
    with (
        closing(IdleTarget(SECRET)) as target,
        socket_drafter(member, SECRET),
        socket.socket() as unlistening,
    ):
        unlistening.bind((hosts[0], port))
        assert "resolves to no address" in refusal(target.attach, f"nowhere.test:{port}")
        assert target.attach(name).endpoint == name
        listed = [(each.endpoint, each.pool, each.connected) for each in target.status().drafters]
        assert listed == [(absent, name, False), (member, name, True)]
        assert "belongs to the pool" in refusal(target.detach, member)
        target.detach(name)
        assert "is not attached" in refusal(target.detach, name)


def test_a_paused_scheduler_is_reported_and_takes_the_drafter_up_later(
    target, address, monkeypatch
):
    monkeypatch.setattr(attachment, "APPLY_TIMEOUT_S", 0.1)
    target.is_paused = True
    with socket_drafter(address):
        with pytest.raises(SpectreError, match="paused or in a long pass"):
            target.attach(address)
        target.is_paused = False
        eventually(lambda: target.status().drafters[0].connected, "it is connected", 10)
