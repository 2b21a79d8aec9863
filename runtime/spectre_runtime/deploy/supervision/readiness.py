"""From started processes to a deployment that has been seen to speculate."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import cycle, islice
from typing import Any

import httpx

from spectre_runtime.client import Client, Reply, UnreachableError, auth_headers
from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.planning.plan import DeploymentPlan, WorkerPlan
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.saved_costs.plausibility import (
    disagreement_with_rounds,
    fault_in_costs,
    without_disturbed_steps,
)
from spectre_runtime.telemetry.saved_costs.store import save_costs
from spectre_runtime.telemetry.snapshot import Snapshot

POLL_S = 0.1
LOCAL_LINK_TIMEOUT_S = 60
FLUSH_WAIT_S = 1
WARM_UP_TOKENS = 24
REPEAT_WARM_UP_TOKENS = 8  # with saved costs, a start only has to show that it speculates
# Model-written. Between them they hold text that is easy to draft and text that is hard.
WARM_UP_PROMPTS = (
    "Question: A train covers 120 km in 2 hours. How fast is it going?\nAnswer: To find",
    "def count_words(text):\n    # Return how often each word occurs.\n",
    "The best way to learn a language is",
    "Monday, Tuesday, Wednesday,",
)
_REPEATING_PROMPT = "one, two, three, four, " * 6 + "one, two,"  # lookup drafts its continuation
LONG_WARM_UP_TOKENS = 1000  # too few to be compressed
_ONE_ROUND_TOKENS = 3  # the prefill's, a draft, and the round's own
_WARM_UP_VARIANTS: tuple[dict[str, Any], ...] = (
    {"sampling_params": {"temperature": 0.7}},
    {"sampling_params": {"temperature": 0.7, "top_p": 0.9, "top_k": 20}},
    {"sampling_params": {"temperature": 0.7, "min_p": 0.05}},
    {
        "sampling_params": {
            "frequency_penalty": 0.1,
            "repetition_penalty": 1.1,
            "min_new_tokens": 2,
        },
        "return_logprob": True,
        "top_logprobs_num": 2,
    },
)


class Cancelled(Exception):
    """The supervisor no longer waits for this start."""


class Readiness:
    """Runs in a thread of its own, so the supervisor can watch for deaths, signals and time."""

    def __init__(
        self,
        plan: DeploymentPlan,
        keys: Secrets,
        report: Report,
        on_loaded: Callable[[WorkerPlan], None] = lambda worker: None,
    ) -> None:
        self._on_loaded = on_loaded
        self._plan = plan
        self._keys = keys
        self._report = report
        self._cache_salt = secrets.token_hex(8)  # no user's request matches the warm-up's text
        self.cancelled = threading.Event()
        self.waiting_for = "the servers to load"

    def reach(self) -> None:
        with httpx.Client(headers=auth_headers(self._keys.api_key), trust_env=False) as http:
            self._await_servers(http)
            if self._plan.front.role == "target":
                admin_key = self._keys.key_for_changes
                client = Client(self._plan.front.url, self._keys.api_key, admin_api_key=admin_key)
                with closing(client):
                    if self._await_drafters(client):
                        self._warm_up(http, client)
                    else:
                        self._warm_up_lookup(http, client)
                    if self._plan.setup_key:
                        self._keep_costs(client, self._plan.setup_key)

    def _keep_costs(self, client: Client, setup_key: str) -> None:
        costs = without_disturbed_steps(self._patiently(client.costs))
        live = self._patiently(client.status).speculation
        fault = fault_in_costs(costs)
        if not fault and live.t_target_ms:
            fault = disagreement_with_rounds(costs, 1, live.t_target_ms)
        if fault and self._plan.reuses_costs:
            self._report(f"warning: the saved costs are wrong: {fault}. Start with --remeasure.")
        elif fault:
            self._report(
                f"warning: the measured costs were not saved: {fault}. "
                "The machine may be busy. The next start measures again."
            )
        elif not self._plan.reuses_costs:
            save_costs(setup_key, costs)

    def _await_servers(self, http: httpx.Client) -> None:
        loading = list(self._plan.workers)
        while loading:
            self.waiting_for = " and ".join(f"the {worker.name}" for worker in loading) + " to load"
            self._pause()
            for worker in [worker for worker in loading if is_ready(http, worker.url)]:
                self._on_loaded(worker)
                self._report(f"{worker.name}: loaded")
                loading.remove(worker)

    def _await_drafters(self, client: Client) -> bool:
        """Whether any drafter is connected. Local ones must be; a remote one may come later."""
        self.waiting_for = "the drafters to connect"
        began = time.monotonic()
        while True:
            drafters = self._patiently(client.status).drafters
            for drafter in drafters:
                if drafter.refusal:
                    raise SpectreError(
                        f"The drafter at {drafter.endpoint} cannot draft for "
                        f"{self._plan.front.model}: {drafter.refusal}"
                    )
            absent = [drafter.endpoint for drafter in drafters if not drafter.connected]
            supervised = {worker.endpoint for worker in self._plan.workers}
            local = [endpoint for endpoint in absent if endpoint in supervised]
            waited = time.monotonic() - began
            if local and waited > LOCAL_LINK_TIMEOUT_S:
                raise SpectreError(
                    f"The drafter at {local[0]} never connected. See `spectre logs`."
                )
            if not absent or (not local and waited >= self._plan.drafter_wait):
                break
            self._pause()
        for endpoint in absent:
            self._report(
                f"No answer from the drafter at {endpoint}; it is used as soon as it answers. "
                "If it runs already, check the address and that both sides have the same secret."
            )
        return len(absent) < len(drafters)

    def _warm_up(self, http: httpx.Client, client: Client) -> None:
        self.waiting_for = "a request to go through speculation"
        self._report("Measuring T_D, T_T and L")
        tuning = self._patiently(client.tuning)
        # Drafting ahead on a shared device slows both models, and would be measured as their cost.
        shared = any(drafter.shares_device for drafter in self._patiently(client.status).drafters)
        measuring = {"mode": "serial" if shared else "ordinary", "lookup": False}
        self._patiently(lambda: client.set(measuring))
        for sent, prompt in enumerate(WARM_UP_PROMPTS * 2, start=1):
            self._generate(http, prompt)
            if _is_measured(self._patiently(client.status)) and (
                sent > 1 or self._plan.reuses_costs
            ):
                break
        else:
            if len(self._plan.workers) > 1:
                raise SpectreError("The drafter connected, but sent no drafts. See `spectre logs`.")
            self._report("No drafts have arrived yet: the drafter may be overloaded.")
        if (status := self._patiently(client.status)).speculation.graphs:
            self._report("Warming up sampling, batches and long prompts")
            self._warm_up_kernels(http, status.target.kv_capacity or 0)
        self._patiently(lambda: client.set({"mode": tuning.mode, "lookup": tuning.lookup}))
        self._flush_cache(http, client)

    def _warm_up_lookup(self, http: httpx.Client, client: Client) -> None:
        """With no drafter there is nothing to measure, but a GPU still has kernels to build."""
        speculation = self._patiently(client.status).speculation
        if not (speculation.graphs and speculation.uses_lookup):
            return
        self.waiting_for = "a request to go through lookup"
        self._report("Warming up sampling and batches")
        self._post_variants(http, {"text": [_REPEATING_PROMPT] * 2}, REPEAT_WARM_UP_TOKENS)
        self._flush_cache(http, client)

    def _flush_cache(self, http: httpx.Client, client: Client) -> None:
        """SGLang refuses while early clients keep it busy. The salt still hides the text."""
        with suppress(httpx.HTTPError):
            http.post(
                f"{client.url}/flush_cache",
                params={"timeout": FLUSH_WAIT_S},
                headers=auth_headers(self._keys.admin_api_key),
            )

    def _warm_up_kernels(self, http: httpx.Client, kv_capacity: int) -> None:
        """A GPU builds a kernel when it is first used, which would stall a user's request.

        The long prompt also shows the planner what a large prefill costs the drafter.
        """
        ids = list(islice(cycle(range(64, 192)), min(LONG_WARM_UP_TOKENS, kv_capacity // 4)))
        self._post(http, {"input_ids": ids, "sampling_params": _sampling(_ONE_ROUND_TOKENS)})
        self._post_variants(http, {"input_ids": [ids[1:6], ids[2:9]]}, _ONE_ROUND_TOKENS)

    def _post_variants(self, http: httpx.Client, batch: dict[str, Any], tokens: int) -> None:
        for variant in _WARM_UP_VARIANTS:
            sampling = _sampling(tokens) | variant["sampling_params"]
            # A server that refuses one of these will never run its kernels either.
            self._post(http, batch | variant | {"sampling_params": sampling})

    def _generate(self, http: httpx.Client, prompt: str) -> None:
        tokens = REPEAT_WARM_UP_TOKENS if self._plan.reuses_costs else WARM_UP_TOKENS
        response = self._post(http, {"text": prompt, "sampling_params": _sampling(tokens)})
        if response.is_error:
            raise SpectreError(f"The first request failed: {response.text[:300]}")

    def _post(self, http: httpx.Client, body: dict[str, Any]) -> httpx.Response:
        """To each replica, since each has kernels to build and costs to learn."""
        replicas = self._plan.front.placement.replicas
        routes = [{"routed_dp_rank": rank} for rank in range(replicas)] if replicas > 1 else [{}]
        try:
            url, timeout = f"{self._plan.front.url}/generate", self._plan.start_timeout
            salted = body | {"cache_salt": self._cache_salt}
            replies = [http.post(url, json=salted | route, timeout=timeout) for route in routes]
            return max(replies, key=lambda reply: reply.is_error)
        except httpx.HTTPError as error:
            raise SpectreError(f"The first request failed ({error}). See `spectre logs`.") from None

    def _patiently(self, call: Callable[[], Reply]) -> Reply:
        while True:
            try:
                return call()
            except UnreachableError:
                self._pause()

    def _pause(self) -> None:
        """The supervisor cancels at the start's deadline, which bounds every loop here."""
        if self.cancelled.wait(POLL_S):
            raise Cancelled


def _sampling(tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}


def is_ready(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/ready", timeout=2).is_success
    except httpx.HTTPError:
        return False


def _is_measured(snapshot: Snapshot) -> bool:
    now = snapshot.speculation
    known = (now.t_draft_ms, now.t_target_ms, now.accept_length)
    return snapshot.totals.drafted > 0 and None not in known
