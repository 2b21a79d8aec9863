"""Two targets and two drafters, over TCP with a secret. The last tests end the drafters."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest
import zmq

from spectre_runtime.client import ATTACH_ROUTE, DETACH_ROUTE, STATUS_ROUTE, auth_headers
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import (
    Chain,
    Device,
    Draft,
    DrafterLoad,
    Drafts,
    Hello,
    Identity,
    Refusal,
    Stage,
    Sync,
    Welcome,
    Work,
)
from spectre_runtime.link.transport.sockets import DrafterSocket, TargetSockets
from spectre_runtime.telemetry.record import RECORD_FILE, read_record
from tests.relay import Relay
from tests.servers.harness import (
    CORES,
    Deployment,
    at_once,
    command,
    eventually,
    free_port,
    meanwhile,
    model_accepted,
    side_by_side,
    take,
    text_of,
)
from tests.servers.launcher import Launched, launched
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import VOCABULARY, tiny_pair
from tests.socket_drafter import socket_drafter

pytestmark = pytest.mark.extended

SECRET = "a secret that only this test uses"
ADMIN_KEY = "the-admin-key"
POOL, HOSTS = "drafters.test", ("127.0.0.2", "127.0.0.3")
STEADY = ["patience", "even"]  # switches of the probe
PROMPTS = random_prompts(6)


class Fleet:
    """One target has both drafters as a DNS pool. The other starts with none, and has keys."""

    def __init__(self, stack, folder):
        self._stack = stack
        self.model, self.small_model = tiny_pair(folder, "qwen2")
        port = free_port()
        self.links = [f"tcp://{host}:{port}" for host in HOSTS]
        self.drafters = [self.start_drafter(0), self.start_drafter(1)]
        pooled = self._start_target("--draft-endpoint", f"tcp://{POOL}:{port}")
        bare = self._start_target("--no-draft", "--admin-api-key", ADMIN_KEY)
        self.pooled, self.bare = Deployment(pooled, lookup=True), Deployment(bare, lookup=True)
        self.bare.client.admin_api_key = ADMIN_KEY
        self.publish(*HOSTS)  # only now, so that the pool's target has started with no drafter
        for drafter in self.drafters:
            drafter.await_ready()
        self.await_pool(*self.links)
        self.expected = self.pooled.plainly(lambda: answers_of(self.pooled))
        for prompt, answer in zip(PROMPTS, self.expected, strict=True):
            assert_greedy(self.model, prompt, answer)

    def start_drafter(self, number):
        own = ["--model", self.small_model, "--listen", self.links[number], "--cpus", CORES[-1]]
        return self._start("drafter", *own)

    def start_borrowed(self, number):
        variables = {"SPECTRE_DRAFT_LISTEN": self.links[number], "SPECTRE_LINK_SECRET": SECRET}
        variables["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "spectre_runtime.engine.models"  # saves time
        lent = launched(self.small_model, STEADY, ["--sleep-on-idle"], **variables)
        return self._stack.enter_context(lent)

    def publish(self, *hosts):
        (self.pooled.command.home / POOL).write_text(" ".join(hosts))

    def await_pool(self, *links):
        def is_whole():
            listed = self.pooled.status().drafters
            states = [(each.address, each.connected, each.draining) for each in listed]
            return sorted(states) == [(link, True, False) for link in links]

        eventually(is_whole, f"the pool is {links}", timeout_s=200, every_s=0.2)

    def _start(self, *arguments):
        options = {"probe": STEADY, "SPECTRE_LINK_SECRET": SECRET}
        return self._stack.enter_context(command(*arguments, "--device", "cpu", **options))

    def _start_target(self, *flags):
        own = ["--target", self.model, "--target-cpus", CORES[0], "--drafter-wait", 1]
        return self._start("up", *own, "--no-lookup", *flags)


@pytest.fixture(scope="module")
def fleet(models):
    with ExitStack() as stack:
        yield Fleet(stack, models / "fleet")


def free_link():
    return f"tcp://127.0.0.1:{free_port()}"


def answers_of(server):
    return at_once(lambda prompt: server.tokens(prompt, 60), PROMPTS)


def under_load(server, expected):
    """Requests run throughout, and none may fail or change."""

    def ask():
        assert answers_of(server) == expected

    return meanwhile(ask)


@contextmanager
def undisturbed(target):
    """It stays ready, misses no reply and opens no breaker."""
    before, states = target.status().totals, set()
    with meanwhile(lambda: states.add(target.status().state), pause_s=0.1):
        yield
    after = target.status().totals
    assert states == {"ready"}
    assert after.missed_replies == before.missed_replies
    assert after.breaker_trips == before.breaker_trips


@contextmanager
def attached(target, address):
    target.client.attach(address)
    try:
        yield
    finally:
        target.client.detach(address)


def await_drafts(target):
    accepted = model_accepted(target.status().totals)
    eventually(lambda: model_accepted(target.status().totals) > accepted, "drafts are accepted")


def await_requests(target, *links):
    def has_requests():
        return {each.address for each in target.status().drafters if each.requests} == set(links)

    eventually(has_requests, f"requests are at {links}")
    await_drafts(target)


def spectre(server, *arguments):
    argv = [sys.executable, "-m", "spectre_cli", *arguments, "--url", server.url]
    return subprocess.run(argv, env=server.environment, capture_output=True, text=True, timeout=90)


def test_a_target_with_no_drafter_gets_its_first_measured(fleet):
    target, url, key = fleet.bare, fleet.drafters[0].url, ["--admin-api-key", ADMIN_KEY]
    assert target.status().drafters == []
    for route in (ATTACH_ROUTE, DETACH_ROUTE):
        assert target.http.post(route, json={"address": url}).status_code == 401
    result = json.loads(spectre(target.command, "attach", url, "--json", *key).stdout)
    assert result["endpoint"] == fleet.links[0]
    assert 2 < result["measured"]["accept_length"] < 4  # it errs about one time in five
    measured = target.status().speculation
    assert measured.t_draft_ms and measured.t_target_ms and measured.accept_length
    with target.speculating("ordinary"):
        assert answers_of(target) == fleet.expected
    assert spectre(target.command, "detach", url, *key).stdout == f"Detached {fleet.links[0]}\n"
    assert (target.status().state, target.status().drafters) == ("ready", [])


def test_a_wrong_address_secret_or_tokenizer_gets_one_line(fleet):
    target, other_secret, other_tokenizer = fleet.bare, *(free_link() for _ in range(2))
    with (
        socket_drafter(other_secret, "another secret"),
        socket_drafter(other_tokenizer, SECRET),
        socket.socket() as unlistening,
        attached(target, fleet.links[0]),
        target.speculating("ordinary"),
        undisturbed(target),
        under_load(target, fleet.expected),
    ):
        unlistening.bind(("127.0.0.1", 0))
        for address, cause in (
            (f"127.0.0.1:{unlistening.getsockname()[1]}", "Nothing listens"),
            (fleet.pooled.url, "is a target"),
            (other_secret, "another link secret"),
            (other_tokenizer, "another tokenizer"),
        ):
            done = spectre(target.command, "attach", address, "--admin-api-key", ADMIN_KEY)
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
            assert cause in done.stderr
        for body in (b"{", b'{"address": 7}', bytes(5000)):
            refused = target.http.post(ATTACH_ROUTE, content=body, headers=auth_headers(ADMIN_KEY))
            assert refused.status_code == 400
        assert target.status().endpoints == [fleet.links[0]]


def test_a_dns_pool_shrinks_and_grows_under_load(fleet):
    target = fleet.pooled
    target.set(mode="ordinary")
    with undisturbed(target), under_load(target, fleet.expected):
        for kept in (slice(1, 2), slice(0, 2)):
            fleet.publish(*HOSTS[kept])
            fleet.await_pool(*fleet.links[kept])
            await_requests(target, *fleet.links[kept])


def test_two_targets_share_a_drafter(fleet, kind):
    def ask(target):
        before = target.status().totals.accepted
        target.set(mode=kind)
        answers = at_once(lambda prompt: target.tokens(prompt, 60), PROMPTS)
        return answers, target.status().totals.accepted > before

    with attached(fleet.bare, fleet.links[0]):
        assert at_once(ask, [fleet.pooled, fleet.bare]) == [(fleet.expected, True)] * 2


@pytest.mark.parametrize(
    ("secret", "answered"), [(SECRET, True), ("another", False), (None, False)]
)
def test_only_the_right_secret_gets_an_answer(fleet, secret, answered):
    link, replies = TargetSockets([fleet.links[0]], secret), []
    for _ in range(100 if answered else 10):
        link.send(0, wire.encode(Hello("another tokenizer", VOCABULARY, 0, [])))
        if replies := link.receive(0.1):
            break
    link.close()
    assert bool(replies) == answered
    if answered:
        refusal = wire.decode_for_target(replies[0][1])
        assert isinstance(refusal, Refusal)
        assert "tokenizer" in refusal.reason


def test_nothing_that_a_drafter_sends_changes_an_answer(fleet):
    target, address, is_attached = fleet.bare, free_link(), threading.Event()
    target.set(mode="ordinary")
    liar = DrafterSocket(address, SECRET)
    identity = Identity(1, "liar", "", Device("elsewhere", ()), 2048, 256)

    def lies(message):
        if isinstance(message, Hello):
            yield wire.encode(Welcome(identity, DrafterLoad()))
        elif isinstance(message, Sync) and not is_attached.is_set():
            yield wire.encode(Drafts(message.round, Stage.DONE, [], [], [], Work()))
        elif isinstance(message, Sync):
            yield b"noise"
            yield wire.frame(bytes(wire.MAX_FRAME_BYTES))
            for number, token in (
                (message.round - 1, 7),
                (message.round, VOCABULARY),
                (message.round, 7),
            ):
                chains = [Chain([token] * 3, [9] * 3)]
                drafts = [Draft(u.request, u.base + len(u.tokens), chains) for u in message.updates]
                yield wire.encode(Drafts(number, Stage.DONE, drafts, [], [], Work()))

    def serve_until(finished):
        def serve():
            liar.socket.poll(20, zmq.POLLIN)
            for sender, frame in liar.receive():
                for lie in lies(wire.decode_for_drafter(frame)):
                    liar.send(sender, lie)
            return finished()

        eventually(serve, "the target is done with the liar")

    answers = []
    with liar.socket, attached(target, fleet.links[0]), ExitStack() as stack:
        side_by_side(
            lambda: (stack.enter_context(attached(target, address)), is_attached.set()),
            lambda: serve_until(is_attached.is_set),
        )
        before = target.status().totals
        side_by_side(
            lambda: answers.extend(at_once(lambda prompt: target.tokens(prompt, 30), PROMPTS)),
            lambda: serve_until(lambda: answers),
        )
    assert answers == [answer[:30] for answer in fleet.expected]
    after = target.status().totals
    assert after.bad_frames >= before.bad_frames + 3
    assert after.stale_replies > before.stale_replies
    assert after.accepted > before.accepted  # from the honest drafter


def test_a_silent_connection_is_replaced(fleet):
    target, address = fleet.bare, free_link()
    target.set(mode="ordinary")
    with Relay(address, fleet.links[1]) as relay, attached(target, address):
        silenced = relay.swallow()
        assert at_once(lambda prompt: target.tokens(prompt, 60), PROMPTS) == fleet.expected
        eventually(lambda: target.status().state == "degraded", "the silence is noticed")
        target.await_ready(timeout_s=30)
        assert relay.connections[-1] not in silenced
        with target.speculating("ordinary"):
            assert at_once(lambda prompt: target.tokens(prompt, 60), PROMPTS) == fleet.expected


def test_a_rolling_restart_loses_no_request_and_no_reply(fleet):
    """One drafter comes back under SGLang's own launcher, and then the other leaves."""
    target = fleet.pooled
    target.set(mode="ordinary")

    def drain(number, stop):
        await_requests(target, *fleet.links)
        stop(fleet.drafters[number])
        assert fleet.drafters[number].process.wait(30) == 0
        await_requests(target, fleet.links[1 - number])

    # Slowed rounds leave the cores to the drafter that is starting.
    with undisturbed(target), under_load(target, fleet.expected), target.slowed(0.1):
        drain(0, lambda drafter: drafter.process.terminate())
        fleet.drafters[0] = fleet.start_borrowed(0)
        fleet.await_pool(*fleet.links)
        fleet.drafters[0].await_ready()
        drain(1, lambda drafter: spectre(drafter, "down"))


@pytest.fixture
def borrowed(fleet):
    """The rolling restart leaves one, unless it was not run."""
    if not isinstance(fleet.drafters[0], Launched):
        fleet.drafters[0].stop()
        fleet.drafters[0] = fleet.start_borrowed(0)
        fleet.drafters[0].await_ready()
    return fleet.drafters[0]


def test_a_borrowed_server_is_attached_under_load_and_no_answer_changes(fleet, borrowed):
    target, own_answers = fleet.bare, answers_of(borrowed)
    assert_greedy(fleet.small_model, PROMPTS[0], own_answers[0])
    status = borrowed.http.get(STATUS_ROUTE).json()
    assert (status["role"], status["borrowed"], status["link"]) == ("drafter", True, fleet.links[0])
    target.set(mode="ordinary")
    with undisturbed(target), under_load(target, fleet.expected), under_load(borrowed, own_answers):
        with attached(target, borrowed.url):
            await_requests(target, fleet.links[0])
            eventually(lambda: target.status().drafters[0].native.running, "its own users run")
        tokens = target.status().totals.tokens
        eventually(lambda: target.status().totals.tokens > tokens, "the target serves on")

    def holds_no_drafts():
        return borrowed.http.get(STATUS_ROUTE).json()["draft"]["kv_tokens"] == 0

    eventually(holds_no_drafts, "its draft KV is freed")


def test_requests_move_to_the_other_drafter_when_one_is_killed(fleet):
    if fleet.drafters[1].process.poll() is not None:  # the rolling restart has stopped it
        fleet.drafters[1] = fleet.start_drafter(1)
        fleet.await_pool(*fleet.links)
    target = fleet.pooled
    expected = target.plainly(lambda: at_once(lambda prompt: target.tokens(prompt, 700), PROMPTS))
    target.await_ready()
    target.set(mode="ordinary")
    run_dir = next(fleet.drafters[1].home.rglob(RECORD_FILE)).parent

    def kill_one():
        eventually(lambda: all(d.requests for d in target.status().drafters), "both are drafting")
        os.killpg(read_record(run_dir).workers[0].process.pid, signal.SIGKILL)
        await_requests(target, fleet.links[0])
        return target.status().totals.accepted

    jobs = [kill_one, lambda: at_once(lambda prompt: target.tokens(prompt, 700), PROMPTS)]
    accepted, answers = side_by_side(*jobs)
    assert answers == expected
    assert target.status().totals.accepted > accepted


def test_a_borrowed_server_drains_at_sigterm_and_finishes_its_own_requests(fleet, borrowed):
    target, expected = fleet.bare, borrowed.complete(PROMPTS[0], 300, {"ignore_eos": True})
    target.set(mode="parallel")
    with (
        attached(target, fleet.links[0]),
        undisturbed(target),
        under_load(target, fleet.expected),
    ):
        await_requests(target, fleet.links[0])
        stream = borrowed.complete(PROMPTS[0], 300, {"ignore_eos": True}, stream=True)
        begun = take(stream, 3)
        borrowed.process.terminate()
        assert begun + text_of(stream) == expected.choices[0].text
        eventually(lambda: not target.status().drafters[0].connected, "it is gone")
        assert target.status().drafters[0].draining
