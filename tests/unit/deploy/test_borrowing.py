"""What a server of SGLang's own launcher makes of its variables and flags."""

import socket
import sys
from types import SimpleNamespace

import pytest

from spectre_cli.options.variables import unread_variables
from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.deploy.planning.borrowing import (
    ServedModel,
    borrowed_spec,
    read_link,
    refuse_unsupported,
)
from spectre_runtime.engine import plugin
from spectre_runtime.errors import UsageError
from tests.unit.deploy.described import QWEN3_06B

SECRET = "a secret that only this test uses"


@pytest.fixture
def variables(monkeypatch):
    def set_them(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"SPECTRE_{name}", value)

    return set_them


@pytest.mark.parametrize("value", [None, "", " "])
def test_without_the_variable_the_plugin_does_nothing(variables, monkeypatch, value):
    monkeypatch.setattr(sys, "argv", ["launch_server", "--device", "cpu"])
    if value is not None:
        variables(DRAFT_LISTEN=value)
    plugin.register_hooks()
    assert (plugin.installed, plugin.cpu_platform()) == (False, None)


@pytest.mark.parametrize(
    ("flags", "engine", "is_ours"),
    [(["--device", "cpu"], "", True), (["--device=cpu"], "1", False), ([], "", False)],
)
def test_the_platform_is_replaced_only_where_sglang_has_none(
    variables, monkeypatch, flags, engine, is_ours
):
    variables(DRAFT_LISTEN="tcp://127.0.0.1:30100")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", engine)
    monkeypatch.setattr(sys, "argv", ["launch_server", *flags])
    assert bool(plugin.cpu_platform()) == is_ours
    assert list(unread_variables("up")) == []


def test_the_link_is_as_protected_as_any_drafters(variables, tmp_path):
    variables(DRAFT_LISTEN="tcp://*:30100")
    with pytest.raises(UsageError, match=r"unencrypted.*SPECTRE_ALLOW_INSECURE_LINK"):
        read_link()
    variables(ALLOW_INSECURE_LINK="yes")
    assert read_link().settings.listen == "tcp://0.0.0.0:30100"
    (tmp_path / "key").write_text(SECRET + "\n")
    variables(ALLOW_INSECURE_LINK="off", LINK_SECRET_FILE=str(tmp_path / "key"))
    assert read_link().secret == SECRET


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DRAFT_LISTEN", "30100"),
        ("LINK_SECRET", "short"),
        ("DRAFT_KV_SHARE", "2"),
        ("NATIVE_EVERY", "often"),
        ("FAST_PATHS", "perhaps"),
    ],
)
def test_a_wrong_variable_is_named(variables, name, value):
    variables(**{"DRAFT_LISTEN": "tcp://127.0.0.1:30100", name: value})
    with pytest.raises(UsageError, match=f"SPECTRE_{name}"):
        read_link()


USUAL = {"tp_size": 1, "disaggregation_mode": "null", "lora_paths": [], "enable_lora": None}
USUAL |= {"speculative_accept_threshold_acc": 1.0, "ssl_keyfile": "key", "grpc_port": 40000}


@pytest.mark.parametrize(
    "option",
    """tp_size pp_size dp_size nnodes use_ray speculative_algorithm enable_lora lora_paths
    disaggregation_mode enable_pdmux encoder_only is_embedding dllm_algorithm tokenizer_worker_num
    grpc_mode smg_grpc_mode""".split(),  # noqa: SIM905
)
def test_what_cannot_draft_is_refused_by_its_flag(option):
    refuse_unsupported(SimpleNamespace(**USUAL))
    with pytest.raises(UsageError, match=f"--{option.replace('_', '-')}\\) cannot draft"):
        refuse_unsupported(SimpleNamespace(**USUAL | {option: 2}))


def served(folder, port=1):
    return ServedModel(
        str(folder), str(folder), "small", "main", None, "cuda", "http://a:1", port, True
    )


def test_the_spec_follows_the_servers_flags_and_the_variables(variables, model, port):
    variables(DRAFT_LISTEN=f"127.0.0.1:{port}", DRAFT_KV_SHARE="0.25", FAST_PATHS="false")
    folder = model(QWEN3_06B)
    spec = borrowed_spec(read_link().settings, served(folder))
    assert (spec.model, spec.listen) == ("small", f"tcp://127.0.0.1:{port}")
    assert (spec.draft_kv_share, spec.fast_paths, spec.is_borrowed) == (0.25, False, True)
    assert spec.tokenizer_fingerprint == read_vocabulary(open_model(str(folder))).fingerprint()


def test_a_taken_port_and_an_unfit_model_are_refused(variables, model, port):
    variables(DRAFT_LISTEN=f"127.0.0.1:{port}")
    settings = read_link().settings
    classifier = {"architectures": ["Qwen3ForSequenceClassification"]}
    with pytest.raises(UsageError, match="no decoder"):
        borrowed_spec(settings, served(model(QWEN3_06B | classifier)))
    with pytest.raises(UsageError, match=r"in use.*SPECTRE_DRAFT_LISTEN"):
        borrowed_spec(settings, served(model(QWEN3_06B), port))
    with socket.create_server(("127.0.0.1", port)), pytest.raises(UsageError, match="in use"):
        borrowed_spec(settings, served(model(QWEN3_06B)))
