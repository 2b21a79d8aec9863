"""The outlines backend, whose grammars cannot roll back."""

import re

import pytest

from tests.servers.harness import ONE_CORE_EACH, deployment, side_by_side
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

PATTERN = r"(\d, ){5}done"


@pytest.mark.extended
def test_a_grammar_decodes_plainly_beside_speculation(tmp_path):
    target, drafter = tiny_pair(tmp_path, vocabulary=SHORT_VOCABULARY)
    (prompt,) = random_prompts(1, below=SHORT_VOCABULARY)
    pair = ["--target", target, "--draft", drafter, *ONE_CORE_EACH]
    with deployment(*pair, "--grammar-backend", "outlines") as up:
        with up.speculating("serial"):
            matched, free = side_by_side(
                lambda: up.complete(prompt, 40, {"regex": PATTERN}), lambda: up.tokens(prompt, 60)
            )
        assert up.status().totals.plain_requests == {"grammar_without_rollback": 1}
    assert re.fullmatch(PATTERN, matched.choices[0].text)
    assert_greedy(target, prompt, free)
