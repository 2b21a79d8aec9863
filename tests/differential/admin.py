"""Calls that inspect or change a server. Each takes a transcript and a `Random`."""

import base64
import json
import pickle
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from tests.differential.requests import TOOLS, extended_sampling, ids, text
from tests.differential.servers import NAME, SCRIPT, WEIGHT


def _status_only(_):
    return None


def _answer(client, prompt, **params):
    params = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True} | params
    return client.post("/generate", {"input_ids": prompt, "sampling_params": params})


def descriptions(client, random):
    for route in ("/", "/ping", "/ready", "/health", "/health_generate", "/v1/models", "/api/tags"):
        client.get(route)
    for route in ("/model_info", "/get_model_info", "/list_external_corpora"):
        client.get(route)
    # They hold the flags, the ports and the load.
    for route in ("/server_info", "/get_server_info", "/v1/loads"):
        client.get(route, keep=_status_only)
    client.get("/v1/models/{model}", model=random.choice([NAME, "another"]))
    client.post("/api/show", {"model": NAME})


def text_tools(client, random):
    client.post("/v1/tokenize", {"model": NAME, "prompt": text(random)})
    client.post("/v1/detokenize", {"model": NAME, "tokens": ids(random)})
    said = {"text": text(random) + "".join(SCRIPT)}
    client.post("/parse_function_call", said | {"tools": TOOLS, "tool_call_parser": "qwen"})
    client.post("/separate_reasoning", said | {"reasoning_parser": "qwen3"})


def housekeeping(client, random):
    client.post("/freeze_gc")
    client.post("/configure_logging", {"log_requests": False})
    client.post("/set_trace_level?level=0")
    client.post("/set_internal_state", {"server_args": {"no_such_setting": 1}})
    client.post("/abort_request", {"rid": f"absent-{random.random()}"})


def features_that_are_off(client, random):
    for route in ("/encode", "/classify"):
        client.post(route, {"text": text(random)})
    for route in ("/v1/embeddings", "/v1/classify"):
        client.post(route, {"model": NAME, "input": text(random)})
    client.post("/v1/audio/transcriptions")
    adapter = {"lora_name": "absent"}
    client.post("/load_lora_adapter", adapter | {"lora_path": "absent"})
    tensors = {"config_dict": {}, "serialized_named_tensors": []}
    client.post("/load_lora_adapter_from_tensors", adapter | tensors)
    client.post("/unload_lora_adapter", adapter)
    client.post("/add_external_corpus", {"documents": ["the sea"]})
    client.post("/remove_external_corpus", {"corpus_id": "absent"})
    client.post("/pd_role_switch", {"new_role": "prefill"})
    client.post("/scale_elastic_ep", {"new_ep_size": 2})
    client.post("/hicache/storage-backend/clear")
    client.call("DELETE", "/hicache/storage-backend", None)
    for route in ("/is_scaling_elastic_ep", "/get_hicache_l3_cache_layout"):
        client.get(route)
    client.get("/remote_instance_transfer_engine_info?rank=0")
    client.get("/get_remote_instance_transfer_engine_info?rank=0")


def weight_groups_that_are_absent(client, _):
    """A real group needs NCCL and a trainer, so only the replies without one are compared."""
    client.post("/destroy_weights_update_group", {"group_name": "absent"})
    client.post("/update_weights_from_distributed", {"names": [], "dtypes": [], "shapes": []})
    for route in (
        "/init_weights_update_group",
        "/init_weights_send_group_for_remote_instance",
        "/send_weights_to_remote_instance",
        "/update_weights_from_ipc",
    ):
        client.post(route, {})


def pause(client, random):
    """Whatever else is in flight is held up, or retracted."""
    client.post("/pause_generation", {"mode": random.choice(["in_place", "retract"])})
    client.post("/continue_generation", {"torch_empty_cache": False})


def flush(client, random):
    prompt = ids(random)
    _answer(client, prompt)
    client.post("/flush_cache?timeout=30")
    client.note("cached", _answer(client, prompt)["meta_info"]["cached_tokens"])


def prefill_only(client, random):
    for more in ({}, {"logprob_start_len": 0}, {"token_ids_logprob": [20], "top_logprobs_num": 2}):
        body = {"input_ids": ids(random), "return_logprob": True} | more
        client.post("/generate", body | {"sampling_params": {"max_new_tokens": 0}})


def hidden_states(client, random):
    """A hit in the prefix cache leaves some out, and a retraction adds some."""
    client.post("/flush_cache?timeout=30")
    params = extended_sampling(random) | {"max_new_tokens": 12}
    body = {"input_ids": ids(random), "sampling_params": params, "return_hidden_states": True}
    client.post("/generate", body)


def abort(client, random):
    params = {"temperature": 0, "max_new_tokens": 300, "ignore_eos": True}
    body = {"input_ids": ids(random), "sampling_params": params, "stream": True, "rid": "doomed"}
    client.post("/slow_down", {"forward_sleep_time": 0.1})
    with client.server.http.stream("POST", "/generate", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        client.post("/abort_request", {"rid": "doomed"})
        client.note("aborted", '"type":"abort"' in "".join(lines))
    client.post("/slow_down", {"forward_sleep_time": None})


def profile(client, random):
    with tempfile.TemporaryDirectory() as folder:
        client.post(
            "/start_profile", {"output_dir": folder, "activities": ["CPU"], "with_stack": False}
        )
        _answer(client, ids(random), max_new_tokens=4)
        client.post("/stop_profile")
        client.note("traces", len(list(Path(folder).iterdir())))


def _without_a_heads_weights(reply):
    return [
        {name: value for name, value in rank["checksums"].items() if not name.startswith("draft.")}
        for rank in reply["ranks"]
    ]


def weights_from_disk(client, random):
    prompt, served = ids(random), Path(client.server.http.get("/model_info").json()["model_path"])
    for folder in (served.with_name("changed"), served):
        # Plain SGLang fails an update that comes before its last request has left the batch.
        client.post("/flush_cache?timeout=30")
        client.post("/update_weights_from_disk", {"model_path": str(folder)})
        client.post("/get_weights_by_name", {"name": WEIGHT, "truncate_size": 2})
        client.post("/weights_checker", {"action": "checksum"}, keep=_without_a_heads_weights)
        body = {"input_ids": prompt, "return_logprob": True}
        client.post(
            "/generate", body | {"sampling_params": {"temperature": 0, "max_new_tokens": 20}}
        )
    client.post("/update_weight_version", {"new_version": "default"})


def one_weight_from_memory(client, random):
    """All the other weights must come through the update as they were."""
    import torch

    prompt, served = ids(random), Path(client.get("/model_info")["model_path"])
    weight = torch.from_numpy(load_file(served / "model.safetensors")[WEIGHT])
    for scale in (-3, 1):
        tensors = base64.b64encode(pickle.dumps([(WEIGHT, scale * weight)])).decode()
        client.post("/begin_weight_update", {})
        client.post("/update_weights_from_tensor", {"serialized_named_tensors": [tensors]})
        client.post("/end_weight_update", {})
        _answer(client, prompt)


def adapters(client, random):
    """For servers with --enable-lora, and an adapter in the folder `adapter` beside the model."""
    import torch

    prompt, served = ids(random), Path(client.get("/model_info")["model_path"])
    folder = served.with_name("adapter")
    weights = load_file(folder / "adapter_model.safetensors")
    halved = {name: torch.from_numpy(values) / 2 for name, values in weights.items()}
    from_memory = {
        "lora_name": "halved",
        "config_dict": json.loads((folder / "adapter_config.json").read_text()),
        "serialized_named_tensors": [base64.b64encode(pickle.dumps(halved)).decode()],
    }
    for path in (folder, folder, served):  # loaded, loaded already, and no adapter
        client.post("/load_lora_adapter", {"lora_name": path.name, "lora_path": str(path)})
    client.post("/load_lora_adapter_from_tensors", from_memory)
    client.get("/v1/models")
    params = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
    batch = {"input_ids": [prompt] * 3, "lora_path": ["adapter", None, "halved"]}
    replies = client.post("/generate", batch | {"sampling_params": params, "return_logprob": True})
    first_logprobs = {reply["meta_info"]["output_token_logprobs"][0][0] for reply in replies}
    assert len(first_logprobs - {None}) == 3, "an adapter changed nothing"
    for name in ("adapter", "absent"):
        body = {"model": f"{NAME}:{name}", "prompt": text(random), "temperature": 0}
        client.post("/v1/completions", body)
    for name in ("adapter", "halved", "absent"):
        client.post("/unload_lora_adapter", {"lora_name": name})
    _answer(client, prompt)


BESIDE_REQUESTS = [text_tools, housekeeping, features_that_are_off, pause]
ON_AN_IDLE_SERVER = [
    descriptions,
    flush,
    prefill_only,
    hidden_states,
    abort,
    profile,
    weight_groups_that_are_absent,
    weights_from_disk,
    one_weight_from_memory,
]
