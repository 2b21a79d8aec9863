"""The load generator: requests a fixed number at a time, at a rate, or at a trace's times."""

import asyncio
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import aiohttp
import msgspec

from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.datasets.rows import Prompt, user_prompt
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.stream import Generation, Reply, open_session, stream_chat

MAX_IN_FLIGHT = 512
MAX_REQUESTS = 100_000


class Load(msgspec.Struct, frozen=True, kw_only=True):
    requests: int
    concurrency: int = MAX_IN_FLIGHT
    rate: float | None = None  # Poisson arrivals a second; None sends as soon as a slot is free
    trace_speed: float | None = None  # for a replay: 2 halves the times between arrivals

    @property
    def has_arrival_times(self) -> bool:
        return self.rate is not None or self.trace_speed is not None

    @property
    def label(self) -> str:
        if self.trace_speed is not None:
            return f"trace at {self.trace_speed:g}×"
        return f"{self.concurrency} at once" if self.rate is None else f"{self.rate:g} req/s"


@dataclass(frozen=True, kw_only=True)
class RequestPlan:
    """What a dataset or a trace says about a request besides its prompt."""

    follow_ups: Sequence[str] = ()  # the user's later turns
    category: str | None = None
    arrival_s: float = 0.0
    output_tokens: int | None = None  # exactly this many
    cache_salt: str | None = None


@dataclass
class Traffic:
    """Requests to one server. Prompts are taken in order, and again from the start if need be."""

    endpoint: Endpoint
    prompts: Sequence[Prompt]
    generation: Generation
    load: Load
    seed: int = 0
    plans: Sequence[RequestPlan] = (RequestPlan(),)  # taken in order like the prompts
    on_reply: Callable[[], None] = lambda: None
    replies: list[Reply] = field(default_factory=list)  # to first turns, in the order sent
    seconds: float = 0.0

    def run(self, beside: Sequence["Traffic"] = ()) -> "Traffic":
        """Send it all. Traffic `beside` it starts with it and is cut off when it ends."""
        asyncio.run(run_beside(self.send, beside))
        return self

    async def send(self) -> None:
        slots = asyncio.Semaphore(self.load.concurrency)
        started = time.perf_counter()

        async def request(prompt: Prompt, plan: RequestPlan, reply: Reply) -> None:
            await self._converse(session, prompt, plan, reply)
            slots.release()
            self.on_reply()

        try:
            async with open_session() as session, asyncio.TaskGroup() as requests:
                for number, offset in enumerate(self._arrivals()):
                    prompt = self.prompts[number % len(self.prompts)]
                    plan = self.plans[number % len(self.plans)]
                    await asyncio.sleep(started + offset - time.perf_counter())
                    await slots.acquire()
                    # At a rate, a wait for a slot is latency that the user would have seen.
                    sent = started + offset if self.load.has_arrival_times else time.perf_counter()
                    reply = Reply(sent=sent, category=plan.category)
                    self.replies.append(reply)
                    requests.create_task(request(prompt, plan, reply))
        finally:
            self.seconds = time.perf_counter() - started

    async def _converse(
        self, session: aiohttp.ClientSession, prompt: Prompt, plan: RequestPlan, reply: Reply
    ) -> None:
        """Send each turn after the answer to the one before. A failure ends the conversation."""
        # A later turn finds the earlier ones in the prefix cache, as it would in production.
        salt = plan.cache_salt or (secrets.token_hex(8) if plan.follow_ups else None)
        generation = replace(self.generation, cache_salt=salt) if salt else self.generation
        if plan.output_tokens is not None:
            generation = replace(generation, max_tokens=plan.output_tokens, ignore_eos=True)
        await stream_chat(session, self.endpoint, prompt, generation, reply)
        for text in plan.follow_ups:
            if not reply.completed:
                return
            prompt = [*prompt, {"role": "assistant", "content": reply.answer}, *user_prompt(text)]
            reply.next_turn = Reply(category=plan.category, prompt=prompt)
            reply = reply.next_turn
            await stream_chat(session, self.endpoint, prompt, generation, reply)

    def _arrivals(self) -> Iterator[float]:
        if self.load.trace_speed is not None:
            yield from (plan.arrival_s for plan in self.plans)
            return
        generator, offset = random.Random(self.seed), 0.0
        for _ in range(self.load.requests):
            yield offset
            offset += generator.expovariate(self.load.rate) if self.load.rate else 0.0

    def require_an_answer(self) -> "Traffic":
        if not any(reply.completed for reply in self.replies):
            raise SpectreError(
                f"Every request to {self.endpoint.url} failed. The first: {self.replies[0].error}. "
                "Check that the server runs and that prompts and answers fit its context."
            )
        return self


async def run_beside(work: Callable[[], Awaitable[None]], beside: Sequence[Traffic]) -> None:
    background = [asyncio.create_task(traffic.send()) for traffic in beside]
    try:
        await work()
    finally:
        for task in background:
            task.cancel()
        await asyncio.gather(*background, return_exceptions=True)


def warm_up(endpoint: Endpoint) -> None:
    """Four tokens: enough to page the weights in, and to fail early on a server that cannot."""
    traffic = Traffic(endpoint, [user_prompt("Hello")], Generation(max_tokens=4), Load(requests=1))
    traffic.run().require_an_answer()
