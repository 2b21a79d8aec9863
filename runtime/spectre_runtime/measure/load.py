"""The load generator: requests a fixed number at a time, or arriving at a rate."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.rows import Prompt, user_prompt
from spectre_runtime.measure.stream import Generation, Reply, open_session, stream_chat

MAX_IN_FLIGHT = 512
MAX_REQUESTS = 100_000


class Load(msgspec.Struct, frozen=True, kw_only=True):
    requests: int
    concurrency: int = MAX_IN_FLIGHT
    rate: float | None = None  # Poisson arrivals a second; None sends as soon as a slot is free

    @property
    def label(self) -> str:
        return f"{self.concurrency} at once" if self.rate is None else f"{self.rate:g} req/s"


@dataclass
class Traffic:
    """Requests to one server. Prompts are taken in order, and again from the start if need be."""

    endpoint: Endpoint
    prompts: Sequence[Prompt]
    generation: Generation
    load: Load
    seed: int = 0
    on_reply: Callable[[Reply], None] = lambda reply: None
    replies: list[Reply] = field(default_factory=list)  # in the order sent
    seconds: float = 0.0

    def run(self, beside: Sequence["Traffic"] = ()) -> "Traffic":
        """Send it all. Traffic `beside` it starts with it and is cut off when it ends."""
        asyncio.run(run_beside(self.send, beside))
        return self

    async def send(self) -> None:
        slots = asyncio.Semaphore(self.load.concurrency)
        started = time.perf_counter()

        async def request(prompt: Prompt, reply: Reply) -> None:
            await stream_chat(session, self.endpoint, prompt, self.generation, reply)
            slots.release()
            self.on_reply(reply)

        try:
            async with open_session() as session, asyncio.TaskGroup() as requests:
                for number, offset in enumerate(self._arrivals()):
                    prompt = self.prompts[number % len(self.prompts)]
                    await asyncio.sleep(started + offset - time.perf_counter())
                    await slots.acquire()
                    # At a rate, a wait for a slot is latency that the user would have seen.
                    reply = Reply() if self.load.rate is None else Reply(sent=started + offset)
                    self.replies.append(reply)
                    requests.create_task(request(prompt, reply))
        finally:
            self.seconds = time.perf_counter() - started

    def _arrivals(self) -> Iterator[float]:
        generator, offset = random.Random(self.seed), 0.0
        for _ in range(self.load.requests):
            yield offset
            offset += generator.expovariate(self.load.rate) if self.load.rate else 0.0

    def require_an_answer(self) -> None:
        if not any(reply.completed for reply in self.replies):
            raise SpectreError(
                f"Every request to {self.endpoint.url} failed. The first: {self.replies[0].error}. "
                "Check that the server runs and that prompts and answers fit its context."
            )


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
    load = Load(requests=1)
    Traffic(
        endpoint, [user_prompt("Hello")], Generation(max_tokens=4), load
    ).run().require_an_answer()
