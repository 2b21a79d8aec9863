"""Valid calls with odd values in some of their fields, which come from the server's own schema."""

import json
from itertools import product
from random import Random

import httpx

from tests.servers.harness import at_once, meanwhile
from tests.servers.tiny_models import HIDDEN

PROMPT = [21, 22, 23, 24, 25]
TOKENS = 6
SAMPLING = {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "Hi"}]
OVERRIDDEN = {"query": [5, 6], "items": [[7]], "label_token_ids": [5]}
OVERRIDDEN |= {"embed_override_token_id": 5, "query_embed_overrides": [[0.5] * HIDDEN]}
EMPTY = [None, "", [], {}, [[]], [None], [""], [{}]]
NUMBERS = [0, 1, 2, -1, -9, 2**31, 2**63, 10**30, 0.5, 1e-300, 3e38, 1e300, float("nan")]
OTHERS = [True, False, "2", "(", "\ud800", "a\0b", "x" * 999]
NESTED = [[0], [1, 3], [-1], [99999], [0.5], [[0]], [[0.5]], ["a"], [True], {"a": "b"}, {"5": 3e38}]
VALUES = EMPTY + NUMBERS + OTHERS + NESTED
# Any other field of /generate must leave the tokens as they are.
_SHAPES_THE_ANSWER = ("text", "input_", "sampling_params", "session_params", "lora_path")


def valid_calls(server):
    """Each has a route and a body."""
    model = {"model": server.model}
    short = model | {"max_tokens": TOKENS}
    options = model | {"options": {"num_predict": TOKENS}, "stream": False}
    opening = {"capacity_of_str_len": 99}
    session = {"id": server.http.post("/open_session", json=opening).json()}
    generate = {"input_ids": PROMPT, "sampling_params": SAMPLING}
    sampled = SAMPLING | {"temperature": 1e-5, "min_new_tokens": 1}
    scored = {"return_logprob": True, "token_ids_logprob": [5]}
    return [
        ("/generate", generate),
        ("/generate", generate | {"stream": True, "sampling_params": sampled} | scored),
        ("/generate", generate | {"input_ids": [PROMPT, PROMPT]}),
        ("/generate", generate | {"sampling_params": {"max_new_tokens": 0}} | scored),
        ("/generate", generate | {"session_params": session}),
        (
            "/vertex_generate",
            {"instances": [{"text": "Hi"}], "parameters": {"sampling_params": SAMPLING}},
        ),
        ("/v1/completions", short | {"prompt": "Hi"}),
        ("/v1/chat/completions", short | {"messages": MESSAGES}),
        ("/v1/chat/completions", short | {"messages": MESSAGES, "stream": True}),
        ("/v1/messages", short | {"messages": MESSAGES}),
        ("/v1/responses", model | {"input": "Hi", "max_output_tokens": 16}),
        ("/api/chat", options | {"messages": MESSAGES}),
        ("/api/generate", options | {"prompt": "Hi"}),
        ("/v1/score", {"query": "Hi", "items": ["a", "b"], "label_token_ids": [5]}),
        ("/v1/score", OVERRIDDEN),
        ("/open_session", opening),
        ("/close_session", {"session_id": "absent"}),
        ("/load_lora_adapter", {"lora_name": "odd", "lora_path": "/absent"}),
        ("/unload_lora_adapter", {"lora_name": "odd"}),
        (
            "/load_lora_adapter_from_tensors",
            {"lora_name": "odd", "config_dict": {}, "serialized_named_tensors": []},
        ),
    ]


def _fields(spec, route, body):
    """As paths into the body. SGLang's types give the fields of its nested tables."""
    from sglang.srt.managers.io_struct import SessionParams
    from sglang.srt.sampling.sampling_params import SamplingParams

    def properties(of):
        schema = spec["paths"][of]["post"]["requestBody"]["content"]["application/json"]["schema"]
        if "$ref" in schema:
            schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return list(schema["properties"])

    nested = {
        "sampling_params": SamplingParams.__struct_fields__,
        "session_params": SessionParams.__struct_fields__,
        "parameters": properties("/generate"),
        "options": ("temperature", "top_k", "top_p", "stop", "seed", "num_predict"),
    }
    inner = [(table, name) for table in nested if table in body for name in [*nested[table], "no"]]
    return [(name,) for name in properties(route)] + inner


def _changed(body, path, value):
    if len(path) == 1:
        return body | {path[0]: value}
    table = body[path[0]]
    return body | {path[0]: _changed(table, path[1:], value)} if isinstance(table, dict) else body


def odd_calls(server, count=None, seed=0):
    """With no count, every value in every field. Otherwise a sample, with up to three in a call."""
    spec, random = server.http.get("/openapi.json").json(), Random(seed)
    calls = [(route, body, _fields(spec, route, body)) for route, body in valid_calls(server)]
    if count is None:
        return [(r, b, [change]) for r, b, fields in calls for change in product(fields, VALUES)]
    return [
        (route, body, [(f, random.choice(VALUES)) for f in random.choices(fields, k=changes)])
        for route, body, fields in random.choices(calls, [len(c[2]) + 9 for c in calls], k=count)
        for changes in [random.choice([1, 1, 2, 3])]
    ]


def faults(server, calls):
    """What went wrong, while a neighbour's streams must end unchanged."""

    def neighbour():
        chunks = server.complete(PROMPT, 60, {"ignore_eos": True}, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    def check_neighbour():
        assert neighbour() == text

    text, tokens = neighbour(), server.tokens(PROMPT, TOKENS)
    with meanwhile(check_neighbour):
        return list(filter(None, at_once(lambda call: fault(server, tokens, *call), calls, 4)))


def fault(server, tokens, route, valid, changes):
    body = valid
    for path, value in changes:
        body = _changed(body, path, value)
    call = f"{route} with {changes!a:.200}"
    try:
        headers = {"Content-Type": "application/json"}
        reply = server.http.post(route, content=json.dumps(body), headers=headers, timeout=60)
    except httpx.HTTPError as error:
        return f"{call}: {error!r}"
    if reply.status_code >= 500 or '"code":500' in reply.text.replace(" ", ""):
        return f"{call}: {reply.status_code} {reply.text:.200}"
    is_plain = valid == {"input_ids": PROMPT, "sampling_params": SAMPLING} and not body.get(
        "stream"
    )
    is_same = not any(path[0].startswith(_SHAPES_THE_ANSWER) for path, _ in changes)
    if reply.is_success and is_plain and is_same and reply.json()["output_ids"] != tokens:
        return f"{call}: other tokens, {reply.text:.200}"
    return None
