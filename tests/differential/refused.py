"""Calls that spectre turns down, with words that its reply must hold. Plain SGLang is not asked.

Most would end it. It answers the last two, which SGLang itself refuses under any speculation.
"""

from tests.differential.servers import NAME, VOCABULARY


def _generate(params=None, **fields):
    return "/generate", {"input_ids": [5, 6], "sampling_params": params or {}} | fields


BEYOND = str(VOCABULARY)
ON_BOTH_SERVERS = [
    (*_generate(input_ids=[5, VOCABULARY]), BEYOND),
    (*_generate(input_ids=[5, -3]), "-3"),
    (*_generate(input_ids=[[5], [VOCABULARY]]), BEYOND),
    ("/v1/completions", {"model": NAME, "prompt": [5, VOCABULARY]}, BEYOND),
    ("/v1/score", {"query": [VOCABULARY], "items": [[5]], "label_token_ids": [5]}, BEYOND),
    (*_generate({"stop_token_ids": [VOCABULARY], "min_new_tokens": 2}), BEYOND),
    (*_generate({"stop_token_ids": [-3], "min_new_tokens": 2}), "-3"),
    (*_generate(return_logprob=True, top_logprobs_num=VOCABULARY + 1), "top_logprobs_num"),
    (*_generate(return_logprob=True, logprob_start_len=-7), "logprob_start_len"),
    (*_generate({"stop_regex": "["}), "unterminated"),
    (*_generate({"top_k": 2**40}), "top_k"),
    (*_generate({"logit_bias": {"5": 1e300}}), "logit_bias"),
    (*_generate(return_hidden_states=[]), "return_hidden_states"),
    (*_generate(positional_embed_overrides=1), "positional_embed_overrides"),
    ("/generate", {"text": ""}, "no tokens"),
    ("/release_memory_occupation", {}, "CPU"),
    ("/resume_memory_occupation", {}, "Not released"),
    ("/start_expert_distribution_record", None, "--expert-distribution-recorder-mode"),
    ("/stop_expert_distribution_record", None, "--expert-distribution-recorder-mode"),
    ("/dump_expert_distribution_record", None, "--expert-distribution-recorder-mode"),
]
ON_THE_TARGET = [
    (*_generate({"beam_width": 2}), "peculative"),
    (*_generate({"top_k": 5}, return_sampling_mask=True), "peculative"),
]
