"""Faults of GPU kernels, planted in the CPU's. Each must stop the start."""

import pytest

from tests.servers.harness import command
from tests.servers.tiny_families import family_pair
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_model

# The context is shorter than two windows, and one key among so many hardly moves a logit.
LONG_WINDOW = {"sliding_window": 900, "max_position_embeddings": 1024}


def errors_of_a_failed_start(target, fault):
    with command("up", "--target", target, "--no-draft", "--device", "cpu", probe=[fault]) as start:
        with pytest.raises(AssertionError):
            start.await_ready()
        assert start.process.returncode == 1
        return " ".join(start.errors.split())


def test_a_start_stops_when_verification_is_wrong(tmp_path):
    target = tiny_model(tmp_path, vocabulary=SHORT_VOCABULARY)
    errors = errors_of_a_failed_start(target, "misplace")
    assert "spectre_cpu attention backend, verification at width 2 disagrees" in errors
    assert "--attention-backend" in errors


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "shape", "fault", "words"),
    [
        ("gemma3_text", LONG_WINDOW, "wide window", "at width 2 sees other keys"),
        ("qwen3_5_text", {}, "stride", "the recurrent state is wrong after a rollback"),
    ],
)
def test_a_start_stops_at_a_planted_fault(tmp_path, family, shape, fault, words):
    target, _ = family_pair(tmp_path, family, **shape)
    assert words in errors_of_a_failed_start(target, fault)
