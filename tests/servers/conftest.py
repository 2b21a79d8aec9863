"""Servers that many tests share. A test may change their settings, but leaves them healthy."""

import pytest

from tests.servers.harness import ONE_CORE_EACH, deployment
from tests.servers.tiny_models import DRAFTER_NOISE, VOCABULARY, tiny_model

TINY_DRAFTER_CONTEXT = 1536


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def tiny_target(models):
    return tiny_model(models / "target", idle_layers=30, context=4096)


@pytest.fixture(scope="session")
def tiny_drafter(models):
    """It has a padded vocabulary and a shorter context."""
    return tiny_model(
        models / "drafter",
        noise=DRAFTER_NOISE,
        vocabulary=VOCABULARY + 128,
        context=TINY_DRAFTER_CONTEXT,
    )


@pytest.fixture(scope="session")
def tiny(tiny_target, tiny_drafter):
    pair = ["--target", tiny_target, "--draft", tiny_drafter, "--breaker-rounds", 8]
    with deployment(*pair, *ONE_CORE_EACH, probe=["garble"]) as running:
        yield running


@pytest.fixture(autouse=True)
def first_settings(request):
    """So that no test depends on the settings that another has left."""
    if "tiny" in request.fixturenames:
        request.getfixturevalue("tiny").reset()


@pytest.fixture(params=["parallel", pytest.param("ordinary", marks=pytest.mark.extended)])
def kind(request):
    return request.param
