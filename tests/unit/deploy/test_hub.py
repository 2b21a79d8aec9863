import json

import httpx
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from spectre_runtime.deploy.models.files import fetch_weights, open_model
from spectre_runtime.deploy.models.names import hub_id
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy.described import QWEN3_06B

COMMIT = "c" * 40
FILES = {
    "config.json": json.dumps(QWEN3_06B).encode(),
    "tokenizer.json": b"{}",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"the same weights",
    "onnx/model.json": b"{}",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a function in the hub's place, and an empty cache in the cache's."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    yield lambda answer: huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(answer))
    )
    huggingface_hub.set_client_factory(default_client_factory)


def serve(request):
    if "/api/models/" in request.url.path:
        siblings = [{"rfilename": name} for name in FILES]
        return httpx.Response(200, json={"id": "Qwen/Qwen3-0.6B", "siblings": siblings})
    name = request.url.path.rpartition("/")[2]
    headers = {"ETag": name, "X-Repo-Commit": COMMIT}
    return httpx.Response(200, headers=headers, content=FILES[name])


def unplugged(request):
    raise httpx.ConnectError("no route")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3-32B", "Qwen/Qwen3-32B"),
        ("DeepSeek-R1-Distill-Qwen-1.5B", "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"),
        ("smollm2-135m-instruct", "HuggingFaceTB/smollm2-135m-instruct"),
        ("https://huggingface.co/me/mine", "me/mine"),
    ],
)
def test_short_names_become_hub_ids(name, expected):
    assert hub_id(name) == expected


@pytest.mark.parametrize("name", ["mystery-7b", "./absent", "/a/b/c", "two words", ""])
def test_other_names_are_refused(name):
    with pytest.raises(UsageError, match="hub id"):
        open_model(name)


def test_weights_download_last_and_once(hub):
    hub(serve)
    model = open_model("qwen3-0.6b")
    assert (model.name, model.stored_bytes) == ("Qwen/Qwen3-0.6B", len(b"weights"))
    assert {path.name for path in model.folder.iterdir()} == {"config.json", "tokenizer.json"}
    fetch_weights(model, print)
    assert (model.folder / "model.safetensors").read_bytes() == b"weights"
    assert not (model.folder / "pytorch_model.bin").exists()
    hub(unplugged)
    assert open_model("qwen3-0.6b").folder == model.folder


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [(403, "GatedRepo", "Accept its licence"), (404, "RepoNotFound", "Check the spelling")],
)
def test_a_refusal_has_a_remedy(hub, status, code, remedy):
    hub(lambda request: httpx.Response(status, headers={"X-Error-Code": code}))
    with pytest.raises(UsageError, match=remedy):
        open_model("me/mine")


def test_a_failed_download_has_a_remedy(hub):
    hub(unplugged)
    with pytest.raises(SpectreError, match="no route\nCheck the network") as caught:
        open_model("me/mine")
    assert caught.value.exit_code == 1


def test_a_folder_with_a_shard_missing_is_refused(model):
    with pytest.raises(UsageError, match="Weights are missing"):
        fetch_weights(open_model(model(QWEN3_06B, stored_bytes=10)), print)
