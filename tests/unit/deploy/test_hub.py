import json
import shlex

import httpx
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from spectre_runtime.deploy.models.files import fetch_weights, open_model
from spectre_runtime.deploy.models.names import hub_id
from spectre_runtime.deploy.planning.planner import plan_up
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, gpu_node
from tests.unit.deploy.local_hub import LocalHub

COMMIT = "c" * 40
FILES = {
    "config.json": json.dumps(QWEN3_06B).encode(),
    "tokenizer.json": b"{}",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"the same weights",
    "onnx/model.json": b"{}",
    "trainer_state.json": b"{}",
    "eval_results.json": b"{}",
}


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


def test_a_listed_file_that_a_mirror_lacks_is_named(hub):
    hub(lambda ask: httpx.Response(404) if "tokenizer" in ask.url.path else serve(ask))
    with pytest.raises(UsageError, match=r"has no tokenizer\.json for Qwen/Qwen3-0\.6B"):
        open_model("qwen3-0.6b")


def test_a_failed_download_has_a_remedy(hub):
    hub(unplugged)
    with pytest.raises(SpectreError, match="no route\nCheck the network") as caught:
        open_model("me/mine")
    assert caught.value.exit_code == 1


def test_a_folder_with_a_shard_missing_is_refused(model):
    with pytest.raises(UsageError, match="Weights are missing"):
        fetch_weights(open_model(model(QWEN3_06B, stored_bytes=10)), print)


@pytest.fixture
def pinned(hub):
    local = LocalHub()
    local.commits = {
        (name, revision): local.add(name, config, revision)
        for name, config in (("me/big", QWEN3_32B), ("me/small", QWEN3_06B))
        for revision in ("main", "v1", "refs/pr/2")
    }
    hub(local)
    return local


@pytest.fixture
def dry_run(spectre, port):
    def run(line):
        common = ("--dry-run", "--json", "--assume-gpus", "2xH100", "--port", port)
        code, out, errors = spectre("up", *shlex.split(line), *common)
        return json.loads(out)["plan"] if code == 0 else (code, errors)

    return run


@pytest.mark.parametrize(
    "line",
    [
        "--target me/big@v1 --draft me/small@refs/pr/2",
        "--target me/big --revision v1 --draft me/small --draft-revision refs/pr/2",
        "--target me/big --target-args '--revision v1' --draft me/small "
        "--draft-args --rev=refs/pr/2",
    ],
)
def test_a_revision_reaches_every_read_the_plan_and_the_saved_costs(pinned, dry_run, line):
    unpinned = dry_run("--target me/big --draft me/small")  # main is in the cache from here on
    pinned.revisions_read.clear()
    plan = dry_run(line)
    commits = [pinned.commits["me/big", "v1"], pinned.commits["me/small", "refs/pr/2"]]
    assert [worker["revision"] for worker in plan["workers"]] == commits
    assert pinned.revisions_read == {"v1", "refs/pr/2", *commits}
    assert plan["workers"][0]["command"]["argv"][4].endswith(commits[0])
    assert plan["workers"][0]["served_as"] == "me/big"
    assert plan["setup_key"] != unpinned["setup_key"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target me/big --target-args '--revision no-such-branch'", "no revision 'no-such-br"),
        ("--target me/big@v1 --revision main", "pinned already"),
        ("--target me/big --revision v1 --target-args '--revision main'", "Give it once"),
        ("--target me/big@../../x", "is no revision"),
        ("--target me/big --target-args --revision", "has no value"),
        ("--target {folder} --revision v1", "has no revisions. Drop --revision"),
        ("--target {folder}@v1", "has no revisions. Drop @v1"),
    ],
)
def test_a_revision_that_cannot_be_honoured_is_refused(pinned, dry_run, model, line, message):
    fetch_weights(open_model("me/big"), print)
    code, errors = dry_run(f"--draft me/small {line.format(folder=model(QWEN3_32B))}")
    assert code == 2
    assert message in errors


def test_weights_come_from_the_planned_commit_into_the_download_dir(pinned, hub, tmp_path, port):
    arguments = ("--download-dir", str(tmp_path / "big disk"))
    settings = UpSettings(target="me/big@v1", draft=("me/small",), target_args=arguments, port=port)
    launch = plan_up(settings, gpu_node(2))
    pinned.add("me/big", QWEN3_06B, "v1")  # the branch moves on
    for model in launch.models:
        fetch_weights(model, print)
        assert (model.folder / "model.safetensors").read_text() == model.commit
        assert model.folder.is_relative_to(tmp_path / "big disk")
    assert not (tmp_path / "cache").exists()
    hub(unplugged)
    assert plan_up(settings, gpu_node(2)).models[0].commit == pinned.commits["me/big", "v1"]


def test_offline_a_limit_and_an_unwritable_folder_each_have_a_remedy(
    hub, pinned, dry_run, tmp_path
):
    (tmp_path / "file").touch()
    _, errors = dry_run(f"--target me/big --draft me/small --download-dir {tmp_path}/file")
    assert "Point --download-dir or HF_HOME at a writable folder" in errors
    hub(lambda request: httpx.Response(429))
    with pytest.raises(SpectreError, match="limiting requests"):
        open_model("me/big")
    huggingface_hub.set_client_factory(default_client_factory)  # which alone knows of offline mode
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    with pytest.raises(SpectreError, match="HF_HUB_OFFLINE forbids a download"):
        open_model("me/big@v1")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status_code": 200, "content": b"cut"}, "finished files are kept"),
        ({"status_code": 403, "headers": {"X-Error-Code": "GatedRepo"}}, "Accept its licence"),
    ],
)
def test_a_transfer_that_fails_has_a_remedy_and_can_be_repeated(pinned, hub, reply, message):
    def failing(request):
        return httpx.Response(**reply) if request.method == "GET" else pinned(request)

    model = open_model("me/big")
    hub(failing)
    with pytest.raises(SpectreError, match=message):
        fetch_weights(model, print)
    hub(pinned)
    fetch_weights(model, print)
    assert (model.folder / "model.safetensors").read_text() == model.commit


def test_a_renamed_repository_starts_offline_under_its_old_name(pinned, hub):
    pinned.renamed["me/old"] = "me/big"
    fetch_weights(model := open_model("me/old"), print)
    hub(unplugged)
    assert open_model("me/old").folder == model.folder


def test_a_server_error_is_tried_again_but_not_for_ever(pinned, hub, monkeypatch):
    monkeypatch.setattr("spectre_runtime.deploy.models.hub.RETRY_PAUSES_S", (0, 0))
    failures = [httpx.Response(503)]
    hub(lambda request: failures.pop() if failures else pinned(request))
    assert open_model("me/big").commit == pinned.commits["me/big", "main"]
    hub(lambda request: httpx.Response(503))
    with pytest.raises(SpectreError, match=r"Could not download me/small: .*503"):
        open_model("me/small")
