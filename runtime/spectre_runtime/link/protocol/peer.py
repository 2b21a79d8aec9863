"""One target, as the drafter's end sees it. Nothing here can reach another target's state."""

from collections import deque
from heapq import nlargest
from math import ceil, inf, log

from spectre_runtime.link.protocol.messages import (
    LEAST_PREFILL,
    MAX_CHAIN,
    MAX_REQUESTS,
    MAX_TIMINGS,
    Draft,
    Drafts,
    Identity,
    Order,
    Stage,
    Sync,
    TargetIdentity,
    Update,
    Work,
)
from spectre_runtime.link.protocol.model import DraftModel
from spectre_runtime.link.protocol.stream import DraftSequence, Stream

CATCH_UP = 4  # a sequence this few tokens behind is drafting, not prefilling
_LEAST_BRANCH_CHANCE = 0.01
_LOW_CONFIDENCE_ODDS = 0.6
_CHUNKS_IN_A_WAIT = 4
_SHORT_PROMPTS_IN_A_CHUNK = 4  # only those this short may hold running requests up
_ROUNDS_TIMED = 4
_PERIOD_SHARE = 0.9  # the rest is for jitter


def steps_above_floor(gain: float, floor: float) -> int:
    """A burst cannot end early, so it takes the steps that would pay even at low confidence."""
    return max(1, ceil((log(floor) - log(max(gain, floor))) / log(_LOW_CONFIDENCE_ODDS)))


class Peer:
    def __init__(self, model: DraftModel, vocabulary: int, now: float) -> None:
        self._model = model
        self.max_guesses = model.max_guesses
        self._vocabulary = vocabulary
        self.heard = now
        self.instance = 0  # as its Hello gives it
        self.identity: TargetIdentity | None = None
        self.round = 0
        self.streams: dict[int, Stream] = {}
        self.work = Work()
        self.changes = 0  # counts what may outdate a burst that was prepared for its streams
        self._order = Order()
        self._reported = Stage.DONE
        self._branched = True
        self._prefill_left = 0  # tokens that the target will still wait for in this round
        self._prefill_seconds_left = inf
        self._unknown: list[int] = []
        self._refused: list[int] = []
        self._recently_refused: deque[int] = deque(maxlen=MAX_REQUESTS)
        self._news = False
        self._periods: deque[float] = deque(maxlen=_ROUNDS_TIMED)  # from drafts to the next call
        self._last_asked: tuple[int, float] | None = None  # a round, and when it had its drafts

    @property
    def tokens(self) -> int:
        return sum(len(stream.main.committed) for stream in self.streams.values())

    @property
    def is_waiting(self) -> bool:
        return self._order.wait and self._reported < Stage.READY

    @property
    def is_owed_drafts(self) -> bool:
        return self._reported < Stage.DONE

    @property
    def prefill_chunk(self) -> int:
        """A wait may end with a whole chunk, so a lowered `quick_prefill` shortens those too."""
        chunk, lowered = self._model.prefill_chunk, self._order.quick_prefill
        return min(chunk, max(LEAST_PREFILL, lowered // _CHUNKS_IN_A_WAIT)) if lowered else chunk

    @property
    def takes_turns(self) -> bool:
        return self._order.takes_turns

    def asked(self, round_: int, now: float) -> None:
        """It wants drafts. An express round asks twice, and the first time counts."""
        if self._last_asked is None or round_ > self._last_asked[0]:
            if self._last_asked:
                self._periods.append(now - self._last_asked[1])
            self._last_asked = round_, now

    def answered(self, now: float) -> None:
        if self._last_asked:
            self._last_asked = self._last_asked[0], now

    def seconds_to_spare(self, now: float) -> float:
        """Until it is likely to ask again. One that is a whole round late has other work."""
        if self._last_asked is None or not self._periods:
            return inf
        period, since = min(self._periods), now - self._last_asked[1]
        return _PERIOD_SHARE * period - since if since < 2 * period else inf

    def apply(self, sync: Sync, identity: Identity, room: int, others_run: bool) -> None:
        """`room` is how many more tokens of context this target may bring."""
        if any(update.verify for update in sync.updates):
            self.asked(sync.round, self.heard)
        else:  # the target is prefilling
            self._last_asked = None
        quick_prefill, longest_prompt = identity.quick_prefill, inf
        self.round, self._order = sync.round, sync.order
        self.changes += 1
        self._reported, self._branched = Stage.WORKING, not sync.order.branches
        self._unknown, self._refused = [], []
        self._prefill_left, self._prefill_seconds_left = quick_prefill, inf
        if sync.order.quick_prefill:
            quick_prefill = min(quick_prefill, sync.order.quick_prefill)
            self._prefill_seconds_left = sync.order.prefill_seconds or inf
        if not self.takes_turns:  # then the target's passes leave time for a long prefill
            quick_prefill = min(quick_prefill, self._model.prefill_chunk)
            if others_run or any(update.base for update in sync.updates):
                longest_prompt = self._model.prefill_chunk // _SHORT_PROMPTS_IN_A_CHUNK
        for update in sync.updates:
            if not update.base:
                self.drop(update.request)
                if not 0 < len(update.tokens) <= room or not self._open(update):
                    self._refused.append(update.request)
                    continue
                room -= len(update.tokens)
            elif not self._extend(update):
                # The reply that told of a refusal may have come too late to count.
                was_refused = update.request in self._recently_refused
                (self._refused if was_refused else self._unknown).append(update.request)
                continue
            stream = self.streams[update.request]
            main = stream.main
            if update.new_start:
                stream.renew(update.new_start)
            stream.verify = min(update.verify, self.max_guesses)
            # Even with nothing to draft, a new prompt is prefilled now, as on the target.
            main.goal = max(self._goal(stream), not update.base)
            if len(main.committed) + main.goal > identity.context:
                self.refuse(update.request)
            elif main.backlog > CATCH_UP:
                most = quick_prefill if main.cache.length else min(quick_prefill, longest_prompt)
                stays = stream.in_background and not self.takes_turns
                stream.in_background = stays or main.backlog > most
                if not stream.in_background:
                    quick_prefill -= main.backlog
                    self._prefill_left -= main.backlog

    def drop(self, request: int) -> None:
        if stream := self.streams.pop(request, None):
            stream.close()
            self.changes += 1

    def refuse(self, request: int) -> None:
        self.drop(request)
        self._refused.append(request)
        self._recently_refused.append(request)
        self._news = True

    def next_sequences(self, may_branch: bool) -> list[tuple[int, DraftSequence, int]]:
        """(request, sequence, guesses missing) for the most urgent work."""
        if self.is_waiting:
            unready = self._unready()
            most = self._steps_above_floor([stream for _, stream in unready])
            return [(n, s.main, min(most, s.verify - len(s.main.guesses))) for n, s in unready]
        streams = [(n, s) for n, s in self.streams.items() if not s.in_background]
        if not self._branched and all(len(s.main.guesses) > s.verify for _, s in streams):
            self._branched = True
            if may_branch:
                self._branch([stream for _, stream in streams])
        sequences = [(n, s.main) for n, s in streams] + [
            (n, b) for n, s in streams for b in s.branches
        ]
        most = self._order.ahead + 1 if self._branched else 1
        return [
            (number, sequence, max(1, min(most, sequence.goal - len(sequence.guesses))))
            for number, sequence in sequences
            if len(sequence.guesses) < sequence.goal
        ]

    def background(self) -> list[tuple[int, Stream]]:
        """The long prompts that may be prefilled now."""
        has_time = self._prefill_left > 0 and self._prefill_seconds_left > 0
        if self._order.takes_turns and not (self.is_waiting and has_time):
            return []
        return [(n, s) for n, s in self.streams.items() if s.in_background]

    def renewals(self) -> list[Stream]:
        return [] if self.takes_turns else [s for s in self.streams.values() if s.awaits_renewal]

    def caught_up(self, stream: Stream) -> None:
        stream.in_background = False
        if stream.verify and not self.takes_turns:  # its round has begun, and the next may be due
            stream.main.goal = 1
        self._reported = min(self._reported, Stage.READY)

    def timed_prefill(self, tokens: int, seconds: float, in_background: bool = False) -> None:
        self.work.prefill_tokens += tokens
        self.work.prefill_seconds += seconds
        self._prefill_left -= tokens if in_background else 0
        self._prefill_seconds_left -= seconds

    def timed_step(self, sequences: int, seconds: float) -> None:
        if len(self.work.steps) < MAX_TIMINGS:
            self.work.steps.append((sequences, max(seconds, 1e-9)))

    def reply(self) -> Drafts | None:
        """A reply, whenever a stage is reached or a request had to go."""
        stage = self._stage()
        if stage == Stage.WORKING or (stage <= self._reported and not self._news):
            return None
        drafts = [
            Draft(
                number,
                len(stream.main.committed),
                [sequence.chain(self._vocabulary) for sequence in (stream.main, *stream.branches)],
            )
            for number, stream in self.streams.items()
            if not stream.in_background
        ]
        refused = self._refused[:MAX_REQUESTS]
        reply = Drafts(self.round, stage, drafts, self._unknown, refused, self.work)
        self._reported, self._news = stage, False
        self._unknown, self._refused, self.work = [], [], Work()
        return reply

    def _open(self, update: Update) -> bool:
        cache = self._model.open(update.sampling) if len(self.streams) < MAX_REQUESTS else None
        if cache is not None:
            self.streams[update.request] = Stream(self._model, cache, update.tokens)
        return cache is not None

    def _extend(self, update: Update) -> bool:
        stream = self.streams.get(update.request)
        known = stream.main.committed[update.base :] if stream else []  # from an express round
        if (
            stream is None
            or len(stream.main.committed) < update.base
            or known != update.tokens[: len(known)]
        ):
            self.drop(update.request)
            return False
        rolled_back, hit = stream.commit(update.tokens[len(known) :])
        self.work.rollbacks += rolled_back
        self.work.branch_hits += hit
        return True

    def _goal(self, stream: Stream) -> int:
        return min(stream.verify + self._order.ahead, self.max_guesses)

    def _unready(self) -> list[tuple[int, Stream]]:
        return [
            (number, stream)
            for number, stream in self.streams.items()
            if len(stream.main.guesses) < stream.verify and not stream.in_background
        ]

    def _steps_above_floor(self, unready: list[Stream]) -> int:
        floor = self._order.floor
        if not floor or self._model.longest_burst == 1:
            return MAX_CHAIN
        return steps_above_floor(sum(stream.reach(self._order.odds) for stream in unready), floor)

    def _stage(self) -> Stage:
        if self.is_waiting and (unready := [stream for _, stream in self._unready()]):
            hopeless = (
                self._order.floor
                and all(stream.main.guesses for stream in unready)
                and sum(stream.reach(self._order.odds) for stream in unready) < self._order.floor
            )
            if not hopeless:
                return Stage.WORKING
            for stream in unready:
                stream.verify = len(stream.main.guesses)
                stream.main.goal = self._goal(stream)
        if self._order.takes_turns and self.background():
            return Stage.WORKING
        unfinished = any(
            len(sequence.guesses) < sequence.goal
            for stream in self.streams.values()
            if not stream.in_background
            for sequence in (stream.main, *stream.branches)
        )
        if not unfinished:
            return Stage.DONE
        return Stage.READY if self._order.wait else Stage.WORKING

    def _branch(self, streams: list[Stream]) -> None:
        points = [
            (*point, stream)
            for stream in streams
            if not stream.branches
            for point in stream.turning_points(self._order.odds)
        ]
        for chance, position, rank, stream in nlargest(
            self._order.branches, points, key=lambda point: point[0]
        ):
            if chance >= _LEAST_BRANCH_CHANCE:
                stream.branch(position, rank, min(self._order.ahead, self.max_guesses))
