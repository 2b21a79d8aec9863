"""A cache that holds part of a model never passes for the model."""

import hashlib
import json

import httpx
import huggingface_hub
import pytest

from spectre_runtime.deploy.models.files import fetch_weights, open_model
from spectre_runtime.errors import SpectreError
from tests.unit.deploy.published import QWEN3_VL_32B

REPO = "Qwen/Qwen3-VL-32B-Instruct"
SHARDS = [f"model-{number:05}-of-00004.safetensors" for number in range(1, 5)]
INDEX = "model.safetensors.index.json"
SMALL = ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"]
SPARE = ["merges.txt", "convert.py"]
FILES = dict.fromkeys([*SHARDS, *SMALL, "chat_template.jinja", *SPARE], "{}") | {
    "config.json": json.dumps(QWEN3_VL_32B),
    INDEX: json.dumps({"weight_map": dict(zip("abcd", SHARDS, strict=True))}),
}
GAPS = [[SHARDS[3], INDEX], ["preprocessor_config.json"], ["tokenizer.json"]]


@pytest.fixture
def cache_without(hub, tmp_path):
    """Fills the cache as another program would, and leaves the hub in reach."""
    commit = hashlib.sha1(bytes(tmp_path)).hexdigest()

    def serve(request):
        if "/api/models/" in request.url.path:
            siblings = [{"rfilename": name} for name in FILES]
            return httpx.Response(200, json={"id": REPO, "siblings": siblings})
        name = request.url.path.rpartition("/")[2]
        headers = {"ETag": name, "X-Repo-Commit": commit}
        return httpx.Response(200, headers=headers, content=FILES[name])

    def fill(absent):
        hub(serve)
        for name in FILES.keys() - absent:
            huggingface_hub.hf_hub_download(REPO, name)

    return fill


def unplugged(request):
    raise httpx.ConnectError("no route")


def fetched():
    fetch_weights(model := open_model(REPO), print)
    return {path.name for path in model.folder.iterdir()}


@pytest.mark.parametrize("absent", [*GAPS, ["chat_template.jinja"]])
def test_missing_files_are_fetched_and_then_the_hub_is_not_asked_again(cache_without, hub, absent):
    cache_without(absent)
    assert fetched() == FILES.keys()
    hub(lambda request: pytest.fail(f"it asked for {request.url}"))
    assert fetched() == FILES.keys()


@pytest.mark.parametrize("absent", GAPS)
def test_offline_an_error_names_them(cache_without, hub, absent):
    cache_without(absent)
    hub(unplugged)
    with pytest.raises(SpectreError, match=f"lacks {absent[0]}"):
        fetched()


def test_offline_a_whole_cache_serves(cache_without, hub):
    cache_without([])
    hub(unplugged)
    assert fetched() == FILES.keys()


def test_files_that_serving_does_not_read_may_stay_missing(cache_without):
    cache_without(SPARE)
    assert fetched() == FILES.keys() - SPARE


def test_a_folder_with_some_shards_and_no_index_is_refused(tmp_path):
    for name in FILES.keys() - {SHARDS[1], INDEX}:
        (tmp_path / name).write_text(FILES[name])
    with pytest.raises(SpectreError, match=SHARDS[1]):
        fetch_weights(open_model(str(tmp_path)), print)
