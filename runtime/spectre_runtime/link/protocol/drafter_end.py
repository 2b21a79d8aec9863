"""The drafter's end of the link, for any number of targets. It does no I/O of its own."""

from collections.abc import Callable
from itertools import chain, islice, zip_longest
from math import inf
from typing import NamedTuple

from spectre_runtime.estimators.costs import PrefillCosts
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.express import Express
from spectre_runtime.link.protocol.messages import (
    LEAST_PREFILL,
    Accepted,
    DrafterLoad,
    Drafts,
    Hello,
    Identity,
    Refusal,
    Release,
    Stage,
    StandBy,
    Sync,
    ToTarget,
    Welcome,
    Work,
)
from spectre_runtime.link.protocol.model import DraftModel, Feed
from spectre_runtime.link.protocol.peer import CATCH_UP, Peer
from spectre_runtime.link.protocol.stream import DraftSequence

MAX_TARGETS = 64
TARGET_EXPIRY_S = 30.0
# A long prompt is prefilled between rounds. Where they leave no time, once in this many steps.
_PREFILL_EVERY = 32


class Task(NamedTuple):
    peer: Peer
    request_id: int
    sequence: DraftSequence
    missing_guesses: int


class DrafterEnd:
    def __init__(
        self, model: DraftModel, identity: Identity, tokenizer: str, load: Callable[[], DrafterLoad]
    ) -> None:
        self._model = model
        self._identity = identity
        self._tokenizer = tokenizer
        self._load = load
        self.now = 0.0  # by frames and steps; a caller with other work moves it on too
        self._prefill_put_off = 0  # steps
        self._prefill_costs = PrefillCosts()
        self._standing_by: dict[Peer, StandBy] = {}
        self._express: dict[Peer, tuple[Express, int]] = {}  # with the peer's changes so far
        self._drafted_express: tuple[Express, Peer] | None = None
        self.peers: dict[bytes, Peer] = {}
        self.outbox: list[tuple[bytes, ToTarget]] = []
        self.bad_frames = 0
        self.admitting = True  # false while native requests are short of memory
        self.is_draining = False

    def receive(self, sender: bytes, data: bytes, now: float) -> int:
        """Returns the steps of an express round, whose reply is waited for: send it at once."""
        self._catch_up()
        try:
            message = wire.decode_for_drafter(data)
        except wire.BadFrameError as error:
            self.bad_frames += 1
            if isinstance(error, wire.VersionError):
                self.outbox.append((sender, Refusal(str(error))))
            return 0
        peer, self.now = self.peers.get(sender), now
        if peer:
            peer.heard = now
        match message:
            case Accepted() if peer:
                peer.asked(message.round, now)
                return self._draft_express(sender, peer, message)
            case StandBy() if peer and self._identity.express:
                self._standing_by[peer] = message
            case Hello():
                self._greet(sender, message, now)
            case Sync() if peer is None:
                # Its next heartbeat is the handshake. Until then it need not wait for us.
                lost = [update.request for update in message.updates]
                self.outbox.append(
                    (sender, Drafts(message.round, Stage.DONE, [], lost, [], Work()))
                )
            case Sync() if peer and message.round > peer.round:
                others_run = any(o.streams for o in self.peers.values() if o is not peer)
                peer.apply(message, self._identity, self._room(peer), others_run)
            case Release() if peer:
                for request in message.requests:
                    peer.drop(request)
        return 0

    def expire(self, now: float) -> None:
        for sender, peer in list(self.peers.items()):
            if now - peer.heard > TARGET_EXPIRY_S:
                self._forget(sender)

    def drain(self) -> None:
        """Tell every target to move its requests. Each is served as usual until it has."""
        self._catch_up()
        self.is_draining = True
        for sender in self.peers:
            self.outbox.append((sender, self._welcome()))

    def collect_replies(self) -> None:
        """Call after `receive`, and after each `step`."""
        self._catch_up()
        for sender, peer in self.peers.items():
            if peer.is_waiting:
                peer.answered(self.now)
            if reply := peer.reply():
                self.outbox.append((sender, reply))

    def step(self, most_steps: int, may_branch: bool) -> int:
        """Do the most urgent work. Returns the steps taken: none when there is no work.

        A chunk of prefill takes as long as many steps, so it counts as all that were allowed.
        """
        prompt = next((sender for sender, peer in self.peers.items() if peer.background()), None)
        tasks = self._fair_tasks(may_branch and prompt is None)
        renewals = (sender for sender, peer in self.peers.items() if peer.renewals())
        if (sender := next(renewals, None) if prompt is None else prompt) is None:
            self._prefill_put_off = 0
        elif chunk := self._next_chunk(self.peers[sender], bool(tasks)):
            self.peers[sender] = peer = self.peers.pop(sender)  # to the back of the queue
            (self._renew if prompt is None else self._prefill)(peer, chunk)
            return most_steps
        if not tasks:
            self._prefill_put_off += 1
            self._prepare_express()
            return 0
        chunk, missing = self._model.prefill_chunk, min(task.missing_guesses for task in tasks)
        steps = min(most_steps, self._model.longest_burst, missing)
        backlog = sum(size for task in tasks if (size := task.sequence.backlog) > CATCH_UP)
        if backlog:
            steps = 1  # or the steps would be timed as part of this prefill
        if tasks := [task for task in tasks if self._reserve(task, steps)]:
            self._draft([task for task in tasks if task.request_id in task.peer.streams], steps)
        self._prefill_put_off += steps
        return max(steps, most_steps * min(backlog, chunk) // chunk)

    def shed(self) -> bool:
        """Free memory: every branch if there is one, else the longest request. False if empty."""
        streams = [(peer, *entry) for peer in self.peers.values() for entry in peer.streams.items()]
        if any(stream.branches for *_, stream in streams):
            for *_, stream in streams:
                stream.drop_branches()
        elif streams:
            peer, request, _ = max(streams, key=lambda entry: entry[2].main.cache.length)
            peer.refuse(request)
        return bool(streams)

    def forget_requests(self) -> None:
        """Targets learn of it at their next Sync, and send the whole context again."""
        for peer in self.peers.values():
            for request in list(peer.streams):
                peer.drop(request)

    def _prepare_express(self) -> None:
        while self._standing_by:
            peer, order = self._standing_by.popitem()
            if express := Express.prepare(self._model, peer, order, self._identity.context):
                self._express[peer] = express, peer.changes

    def _draft_express(self, sender: bytes, peer: Peer, outcome: Accepted) -> int:
        """If nothing can be prepared, the Sync that follows is served as usual."""
        # A burst serves one target. While others are owed drafts, steps must serve them all.
        if any(other.is_owed_drafts for other in self.peers.values() if other is not peer):
            self._standing_by.pop(peer, None)
            self._express.pop(peer, None)
            return 0
        self._prepare_express()
        express, changes = self._express.pop(peer, (None, 0))
        reply = express.draft(outcome) if express and changes == peer.changes else None
        if not (express and reply):
            return 0
        self.outbox.append((sender, reply))
        self._drafted_express = express, peer
        return len(next(filter(None, reply.drafts)))

    def _catch_up(self) -> None:
        if self._drafted_express:
            (express, peer), self._drafted_express = self._drafted_express, None
            express.catch_up(peer)

    def _greet(self, sender: bytes, hello: Hello, now: float) -> None:
        if hello.tokenizer != self._tokenizer:
            reason = (
                f"{self._identity.model} has another tokenizer; use a drafter of the same family"
            )
            self.outbox.append((sender, Refusal(reason)))
            return
        if sender not in self.peers:
            self._follow(hello.instance, sender, now)
        if hello.parting or (self.is_draining and sender not in self.peers):
            self._forget(sender)
            self.outbox.append((sender, self._welcome()))
            return
        if sender not in self.peers:
            if len(self.peers) >= MAX_TARGETS:
                reason = f"it already serves {MAX_TARGETS} targets; start another drafter"
                self.outbox.append((sender, Refusal(reason)))
                return
            self.peers[sender] = Peer(self._model, hello.vocabulary, now)
        peer = self.peers[sender]
        peer.instance, peer.identity = hello.instance, hello.target
        if hello.round >= peer.round:
            for request in peer.streams.keys() - set(hello.requests):
                peer.drop(request)
        self.outbox.append((sender, self._welcome()))

    def _welcome(self) -> Welcome:
        return Welcome(self._identity, self._load(), self.is_draining)

    def _forget(self, sender: bytes) -> None:
        if peer := self.peers.pop(sender, None):
            for request in list(peer.streams):
                peer.drop(request)
            self._standing_by.pop(peer, None)
            self._express.pop(peer, None)

    def _follow(self, instance: int, sender: bytes, now: float) -> None:
        """A target that has connected anew keeps its requests, its place and its share of KV."""
        old = next((old for old, peer in self.peers.items() if peer.instance == instance), None)
        if old is not None:
            self.peers[sender] = peer = self.peers.pop(old)
            peer.heard = now

    def _room(self, peer: Peer) -> int:
        """Tokens of new context that fit, within this target's equal share of the cap."""
        if not self.admitting:
            return 0
        rivals = sum(1 for other in self.peers.values() if other.streams and other is not peer)
        return self._model.kv_cap // (1 + rivals) - peer.tokens

    def _fair_tasks(self, may_branch: bool) -> list[Task]:
        """Each target's most urgent sequences, taken from the targets in turn."""
        queues = [
            [Task(peer, *entry) for entry in peer.next_sequences(may_branch)]
            for peer in self.peers.values()
        ]
        in_turn = filter(None, chain.from_iterable(zip_longest(*queues)))
        return list(islice(in_turn, self._model.most_sequences))

    def _reserve(self, task: Task, steps: int) -> bool:
        peer, request, sequence, _ = task
        stream = peer.streams.get(request)
        if stream is None:
            return False
        if self._model.reserve(
            sequence.cache, sequence.cache.length + sequence.backlog + steps - 1
        ):
            return True
        if sequence is stream.main:
            peer.refuse(request)
        else:
            sequence.goal = 0
        return False

    def _draft(self, tasks: list[Task], steps: int) -> None:
        if not tasks:
            return
        feeds = [
            Feed(sequence.cache, sequence.unfed(sequence.backlog)) for _, _, sequence, _ in tasks
        ]
        guesses, seconds = self._model.run(feeds, steps)
        self.now += seconds
        for task, new in zip(tasks, guesses, strict=True):
            task.sequence.guesses += new
        prefilled = sum(len(feed.tokens) for feed in feeds if len(feed.tokens) > CATCH_UP)
        for peer in {task.peer for task in tasks}:
            if prefilled:
                peer.timed_prefill(prefilled, seconds)
            else:
                for _ in range(steps):
                    peer.timed_step(len(tasks), seconds / steps)

    def _next_chunk(self, peer: Peer, has_tasks: bool) -> int:
        """Tokens that would be prefilled before any target asks for drafts again."""
        chunk, peers = peer.prefill_chunk, self.peers.values()
        if self._prefill_put_off >= _PREFILL_EVERY * (1 + any(p.is_waiting for p in peers)):
            return chunk
        if has_tasks:
            return 0
        if peer.takes_turns:  # it is waiting for its prompts too
            return chunk
        spare = min(other.seconds_to_spare(self.now) for other in peers)
        sizes = [chunk, min(chunk, max(LEAST_PREFILL, chunk // 2))]  # less would save little time
        if spare < inf and not self._prefill_costs.seconds(chunk):  # none has been timed yet
            del sizes[:-1]
        return next((size for size in sizes if self._prefill_costs.seconds(size) < spare), 0)

    def _prefill(self, peer: Peer, room: int) -> None:
        """Up to `room` tokens of this target's long prompts."""
        feeds, streams = [], []
        for request, stream in peer.background()[: self._model.most_sequences]:
            sequence = stream.main
            tokens = sequence.unfed(min(room, sequence.backlog - 1))
            if not self._model.reserve(sequence.cache, sequence.cache.length + len(tokens)):
                peer.refuse(request)
                continue
            streams.append(stream)
            feeds.append(Feed(sequence.cache, tokens))
            if not (room := room - len(tokens)):
                break
        peer.timed_prefill(*self._run_prefill(feeds), in_background=True)
        for stream in streams:
            if stream.main.backlog <= CATCH_UP:
                peer.caught_up(stream)

    def _renew(self, peer: Peer, room: int) -> None:
        """The same for the new passages of its compressed prompts."""
        feeds, streams = [], []
        for stream in peer.renewals()[: self._model.most_sequences]:
            if room > 0 and (feed := stream.renewal_feed(room)):
                streams.append(stream)
                feeds.append(feed)
                room -= len(feed.tokens)
        self._run_prefill(feeds)
        peer.changes += sum(stream.finish_renewal() for stream in streams)

    def _run_prefill(self, feeds: list[Feed]) -> tuple[int, float]:
        """Returns the tokens, and the seconds."""
        self._prefill_put_off, tokens = 0, sum(len(feed.tokens) for feed in feeds)
        if not tokens:
            return 0, 0.0
        _, seconds = self._model.run([feed for feed in feeds if feed.tokens], 1)
        self._prefill_costs.observe(tokens, max(seconds, 1e-9))
        self.now += seconds
        return tokens, seconds
