"""Which long prompts mode `auto` compresses: quicker draft steps, weighed against fewer hits."""

from collections.abc import Callable, Sequence
from math import inf, log

from spectre_runtime.estimators.acceptance import CompressionLoss
from spectre_runtime.estimators.average import Average
from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.spec.planner.plan import SWITCH_MARGIN, Forecast
from spectre_runtime.spec.sources.remote.prefill import likely_remaining

_REVIEW_ROUNDS = 16
_LENGTH_CLASS = 4  # prompts within this factor are compressed together
_ROUNDS_TO_SWITCH = 2  # without drafts, beside the time of the prefill
_TOKENS_TO_SWITCH = 1 << 16  # of the prompts that one round sends anew, which bounds its host time
_FOLLOW_AFTER = 6  # new tokens of an answer
_TOKENS_TO_FOLLOW = 1 << 18  # of the prompts that one round searches, for the same reason
_LEAST_TO_FOLLOW = 8192  # what any shorter prompt counts as
_INDEXING = 6  # searches that the first one costs


class CompressionPlanner:
    def __init__(self) -> None:
        self.loss = CompressionLoss()
        self.long_requests: dict[RemoteRequest, None] = {}
        self._threshold = inf  # longer prompts are compressed
        self._recent_share = Average(4)  # of the requests behind the measured agreement
        self._next_review = 0
        self._to_switch: list[RemoteRequest] = []
        self._switching: list[RemoteRequest] = []

    def open(self, request: RemoteRequest) -> None:
        if request.prompt_len > SHORT_PROMPT:
            self.long_requests[request], self._next_review = None, 0
            request.wants_compression = request.prompt_len > self._threshold

    def release(self, request: RemoteRequest) -> None:
        self.long_requests.pop(request, None)

    def is_due(self, round_number: int) -> bool:
        return bool(self.long_requests) and round_number >= self._next_review

    def note(self, requests: Sequence[RemoteRequest]) -> None:
        """Call as rounds are planned, with the running requests."""
        if drafted := [request.num_hidden > 0 for request in requests if request.is_prefilled]:
            self._recent_share.add(sum(drafted) / len(drafted))

    def agreement(self, measured: float, share: float) -> float:
        """What `measured` becomes with this share of the requests compressed."""
        loss = self.loss.share
        return min(1.0, measured * (1 - share * loss) / (1 - self._recent_share.get(0.0) * loss))

    def compress_new_ones(self) -> None:
        self._threshold = SHORT_PROMPT
        for request in self.long_requests:
            request.wants_compression |= not request.synced_len

    def review(
        self,
        round_number: int,
        batch: int,
        forecast: Callable[[], Forecast],
        prefill_seconds: Callable[[RemoteRequest], float],
    ) -> None:
        """Both functions read each request's `wants_compression`, which this sets."""
        self._next_review = round_number + _REVIEW_ROUNDS
        before = {request: request.wants_compression for request in self.long_requests}
        current, options = forecast(), {}
        for threshold in [*sorted(set(map(_class_of, before))), inf]:
            options[threshold] = forecast() if self._want(threshold, before) else current
        threshold, best = max(options.items(), key=lambda option: option[1].rate)
        changed = self._want(threshold, before)
        gain = best.rate / current.rate - 1 if best.rate > SWITCH_MARGIN * current.rate else 0.0
        if gain:
            self._threshold = threshold
        round_seconds = best.verify + best.wait
        for request in changed:
            # The whole batch gains, and only this request goes without drafts for a while.
            won = gain * batch / len(changed) * likely_remaining(request) * batch / best.rate
            lost = prefill_seconds(request) + _ROUNDS_TO_SWITCH * round_seconds
            if won <= (lost if request.synced_len else 0.0):
                request.wants_compression = before[request]
        if best.kind == "plain":
            self.compress_new_ones()  # so that probes cost little
        self._to_switch = [request for request in before if request.must_switch]

    def next_to_switch(self) -> list[RemoteRequest]:
        """Requests to send anew. A few go at a time, so that the others keep their drafts."""
        if not self._to_switch or any(r.synced_len and not r.is_prefilled for r in self._switching):
            return []
        self._switching, room = [], _TOKENS_TO_SWITCH
        while self._to_switch and room > 0:
            if (request := self._to_switch.pop()).must_switch:
                self._switching.append(request)
                room -= request.prompt_len if request.wants_compression else room
        return self._switching

    def follow_answers(self) -> None:
        """For the requests that have waited longest. Call it while the device is busy."""
        room = _TOKENS_TO_FOLLOW
        for request in list(self.long_requests):
            passages = request.passages
            if room > 0 and passages and passages.unfollowed >= _FOLLOW_AFTER:
                searches = 1 if passages.is_indexed else _INDEXING
                room -= searches * max(passages.end, _LEAST_TO_FOLLOW)
                request.follow_answer()
                self.long_requests[request] = self.long_requests.pop(request)  # to the back

    def _want(self, threshold: float, before: dict[RemoteRequest, bool]) -> list[RemoteRequest]:
        """Returns the requests for which that is a change."""
        for request in before:
            request.wants_compression = request.prompt_len > threshold
        return [request for request, was in before.items() if request.wants_compression != was]


def _class_of(request: RemoteRequest) -> float:
    """The threshold just below its prompt's length."""
    steps = int(log((request.prompt_len - 0.5) / SHORT_PROMPT, _LENGTH_CLASS))
    return SHORT_PROMPT * _LENGTH_CLASS**steps
