"""More of SGLang's own launcher. `test_fleet.py` has a borrowed server in the usual run."""

import pytest

from tests.servers.harness import at_once, free_port, plain_server, started_together
from tests.servers.launcher import SERVE, launched
from tests.servers.reference import random_prompts
from tests.servers.tiny_families import family_pair

PROMPTS = random_prompts(4)

pytestmark = pytest.mark.extended


@pytest.fixture
def link():
    return f"tcp://127.0.0.1:{free_port()}"


def test_sglang_serve_answers_as_a_plain_server_while_it_drafts(tiny, tiny_drafter, link):
    def ask(server):
        return at_once(lambda prompt: server.tokens(prompt, 60), PROMPTS)

    lent = launched(tiny_drafter, ["spawn"], launcher=SERVE, SPECTRE_DRAFT_LISTEN=link)
    with started_together(lent, plain_server(str(tiny_drafter))) as (borrowed, plain):
        borrowed.await_ready()
        expected = [tiny.plainly(lambda: ask(tiny)), ask(plain)]
        tiny.client.attach(borrowed.url)
        tiny.client.detach(tiny.drafter.url)
        try:
            with tiny.speculating("ordinary"):
                assert at_once(ask, [tiny, borrowed]) == expected
            assert borrowed.http.post("/release_memory_occupation", json={}).status_code == 400
            borrowed.flush_cache()
            assert ask(borrowed) == expected[1]
        finally:
            tiny.client.attach(tiny.drafter.url)
            tiny.client.detach(link)


@pytest.mark.parametrize(
    ("flags", "address", "cause"),
    [
        (["--tp-size", 2], None, "tensor parallelism (--tp-size) cannot draft"),
        ([], "tcp://0.0.0.0:30100", "unencrypted and unauthenticated"),
    ],
)
def test_a_server_that_cannot_draft_ends_with_the_cause(tiny_drafter, link, flags, address, cause):
    with launched(tiny_drafter, flags=flags, SPECTRE_DRAFT_LISTEN=address or link) as server:
        assert server.process.wait(200) == 1
        assert cause in server.log.splitlines()[-1]
        assert "Traceback" not in server.log and "Load weight" not in server.log


def test_a_server_with_a_window_pool_is_refused_before_it_loads(models, link):
    model, _ = family_pair(models / "borrowed", "gpt_oss")
    with launched(model, SPECTRE_DRAFT_LISTEN=link) as server:
        assert server.process.wait(200) == 1
        assert "--disable-hybrid-swa-memory" in server.log.splitlines()[-1]
        assert "Load weight" not in server.log
