"""Seeded requests for each route that runs the model. Each takes a transcript and a `Random`."""

import json

from tests.differential.servers import CONTEXT, NAME, SCRIPT_IDS
from tests.servers.tiny_models import SHORT_VOCABULARY

WORDS = "the sea is near a hill and we can see it from here 你好 🌍 if you go up".split()  # noqa: SIM905
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "locate", "description": "Finds a city", "parameters": PLACE}
TOOLS = [{"type": "function", "function": FUNCTION}]
STOPS = ["e", " t", "in", "it qu", "now.", "Lima", "er", "s ", "</think>"]


def text(random):
    return " ".join(random.choices(WORDS, k=random.choice([1, 5, 12, 50])))


def ids(random):
    prompt = [random.randrange(17, SHORT_VOCABULARY) for _ in range(random.choice([1, 9, 90]))]
    return prompt + random.choice([[], [], [random.choice(list(SCRIPT_IDS.values()))]])


def messages(random):
    roles = ["user", "assistant", "user"][: random.choice([1, 3])]
    return [{"role": role, "content": text(random)} for role in roles]


def some(random, *choices, chance=0.2):
    """A few of these dictionaries, joined."""
    return {k: v for choice in choices if random.random() < chance for k, v in choice.items()}


def sampling(random):
    """What every API can express. Each choice leaves one best token, so answers must be equal."""
    only_the_best = [{"temperature": 0}] * 4 + [{"temperature": 1, "top_p": 1e-6}]
    # Never both: plain SGLang applies them in an order that differs from process to process.
    penalties = [{"frequency_penalty": 1.5, "presence_penalty": 0.5}, {"repetition_penalty": 1.7}]
    stops = some(random, {"stop": random.sample(STOPS, 2)})
    return random.choice(only_the_best) | random.choice([*penalties, {}, {}, {}]) | stops


def extended_sampling(random):
    grammar = [{"regex": "[a-z ]{3,20}"}, {"ebnf": 'root ::= ("a" | "the" | " ")+ "."'}, *[{}] * 6]
    return (
        sampling(random)
        | random.choice(grammar)
        | some(random, {"ignore_eos": True}, chance=0.4)
        | some(
            random,
            {"stop_token_ids": random.sample(range(SHORT_VOCABULARY + 9), 60)},
            {"stop_regex": r"[aeiou]{2}|t$"},
            {"no_stop_trim": True},
            {"skip_special_tokens": False},
            {"logit_bias": {str(SCRIPT_IDS[random.choice(["<think>", "Checking"])]): 12}},
            chance=0.15,
        )
    )


def length(random):
    return random.choice([1, 2, 3, 5, 8, 13, 24, 40])


def streaming(random):
    return {"stream": random.random() < 0.5}


def generate(client, random):
    most = random.choice([0, length(random), length(random), length(random)])
    params = extended_sampling(random) | {"max_new_tokens": most}
    params |= some(random, {"stream_interval": 3}, {"n": 2})
    if not {"regex", "ebnf"} & params.keys():  # together they can end plain SGLang
        params |= some(random, {"min_new_tokens": most // 2})
    prompts = [{"text": text(random)}, {"input_ids": ids(random)}] * 3
    prompt = random.choice([*prompts, {"input_ids": [ids(random), ids(random)]}])
    logprobs = {"return_logprob": True} | some(
        random,
        {"top_logprobs_num": 2},
        {"token_ids_logprob": [20, 700]},
        {"return_text_in_logprobs": True},
        {"logprob_start_len": 0},
        chance=0.4,
    )
    extras = some(random, logprobs, chance=0.4) | some(random, {"require_reasoning": True})
    # With other requests in its batch, plain SGLang adds the logprob of a token that it drops.
    if most == 0 and "return_logprob" in extras:
        params["max_new_tokens"] = 1
    client.post("/generate", prompt | streaming(random) | extras | {"sampling_params": params})


def at_the_context_limit(client, random):
    prompt = [
        random.randrange(17, SHORT_VOCABULARY) for _ in range(CONTEXT - random.randrange(4, 24))
    ]
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": CONTEXT - len(prompt)}
    client.post("/generate", {"input_ids": prompt, "sampling_params": params})


def session(client, random):
    opening = {"capacity_of_str_len": 1000, "streaming": random.random() < 0.7}
    place = {"id": client.post("/open_session", opening)}
    for _ in range(3):
        params = extended_sampling(random) | {"max_new_tokens": length(random)}
        body = {"input_ids": ids(random), "sampling_params": params, "session_params": place}
        place = place | {"rid": client.post("/generate", body)["meta_info"]["id"]}
    client.post("/close_session", {"session_id": place["id"]})


def _openai(random):
    body = {"model": NAME, "max_tokens": length(random)} | extended_sampling(random)
    with_usage = {"stream": True, "stream_options": {"include_usage": True}}
    return body | some(random, with_usage, chance=0.6) | some(random, {"n": 2}, chance=0.1)


def completion(client, random):
    body = _openai(random) | {"prompt": random.choice([text(random), ids(random)])}
    client.post("/v1/completions", body | some(random, {"logprobs": 2}, {"echo": True}))


def chat(client, random):
    body = _openai(random) | {"messages": messages(random)}
    as_json = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    if not {"regex", "ebnf"} & body.keys():
        forced = [{"tools": TOOLS, "tool_choice": "required"}, {"response_format": as_json}]
        body |= random.choice([*forced, {}, *[{"tools": TOOLS}] * 4])
    body |= some(
        random,
        {"logprobs": True, "top_logprobs": 2},
        {"separate_reasoning": False},
        {"stream_reasoning": False},
    )
    body |= some(random, {"chat_template_kwargs": {"enable_thinking": False}}, chance=0.5)
    client.post(random.choice(["/v1/chat/completions"] * 9 + ["/invocations"]), body)


def response(client, random):
    body = {"model": NAME, "input": text(random), "max_output_tokens": 8 + length(random)}
    body |= sampling(random) | some(
        random, {"tools": [{"type": "function"} | FUNCTION]}, chance=0.7
    )
    body |= streaming(random)
    reply = client.post("/v1/responses", body)
    if not body["stream"]:
        client.get("/v1/responses/{response_id}", response_id=reply.get("id"))
        client.post("/v1/responses/{response_id}/cancel", response_id=reply.get("id"))


def anthropic(client, random):
    body = {"model": NAME, "messages": messages(random)}
    body |= some(random, {"tools": [{"name": "locate", "input_schema": PLACE}]}, chance=0.7)
    client.post("/v1/messages/count_tokens", body)
    body |= {"max_tokens": length(random), "temperature": 0} | streaming(random)
    client.post("/v1/messages", body | some(random, {"stop_sequences": random.sample(STOPS, 2)}))


def ollama(client, random):
    options = {"temperature": 0, "num_predict": length(random)}
    body = {"model": NAME, "options": options} | streaming(random)
    client.post("/api/chat", body | {"messages": messages(random)})
    client.post("/api/generate", body | {"prompt": text(random)})


def vertex(client, random):
    params = {"sampling_params": sampling(random) | {"max_new_tokens": length(random)}}
    client.post("/vertex_generate", {"instances": [{"text": text(random)}], "parameters": params})


def scores(client, random):
    """These read one pass's probabilities, and generate nothing."""
    items = {"query": text(random), "items": [text(random), text(random)]}
    client.post("/v1/score", items | {"label_token_ids": [20, 700], "apply_softmax": True})
    question = {"id": "wet", "type": "yes_no", "question": "Is it wet?"}
    client.post("/v1/decisions", {"input": text(random), "questions": [question]})
    questions = {"wet": {"type": "noul", "instructions": "Is it wet?"}}
    client.post("/v1/systemone", {"model": NAME, "state": text(random), "questions": questions})
    client.post("/v1/rerank", {"query": text(random), "documents": [text(random)]})


def malformed(client, random):
    wrong = random.choice(
        [
            {"top_p": 7},
            {"regex": "("},
            {"json_schema": json.dumps({"type": "colour"})},
            {"logit_bias": {"999999": 1}},
            {"max_new_tokens": 99999},
            {"max_new_tokens": -1},
            {"min_new_tokens": 9, "max_new_tokens": 3},
            {"min_p": 2},
        ]
    )
    params = wrong | {"temperature": 0}
    client.post("/generate", {"text": text(random), "sampling_params": params} | streaming(random))


WEIGHTS = {
    generate: 24,
    chat: 30,
    completion: 10,
    session: 4,
    response: 6,
    anthropic: 6,
    ollama: 1,
    vertex: 1,
    scores: 1,
    at_the_context_limit: 1,
    malformed: 2,
}
