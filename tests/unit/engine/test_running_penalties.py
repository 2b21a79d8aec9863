"""Counts on the device against penalties worked out afresh from each request's whole output."""

from random import Random
from types import SimpleNamespace

import torch

from spectre_runtime.engine.target.penalties import chain_penalties
from spectre_runtime.engine.target.running_penalties import RunningPenalties

VOCABULARY, PROMPT = 7, [1, 2, 3]


class Req:
    def __init__(self, random, row):
        self.row, self.origin_input_ids, self.output_ids = row, PROMPT, []
        self.eos_token_ids, self.tokenizer = {0}, None
        self.sampling_params = SimpleNamespace(
            frequency_penalty=random.choice([0, 0.7]),
            presence_penalty=random.choice([0, -0.3]),
            repetition_penalty=random.choice([1, 1.4]),
            min_new_tokens=random.choice([0, 6]),
            stop_token_ids={5},
        )


def batch_of(reqs):
    lengths = [len(PROMPT) + len(req.output_ids) - 1 for req in reqs]
    rows = torch.tensor([req.row for req in reqs])
    return SimpleNamespace(
        reqs=list(reqs), req_pool_indices_cpu=rows, seq_lens=torch.tensor(lengths)
    )


def test_they_agree_as_requests_join_leave_and_come_back():
    random, penalties, reqs = Random(0), RunningPenalties(VOCABULARY, "cpu"), []
    torch.manual_seed(0)
    for _ in range(300):
        roll = random.random()
        if roll < 0.3 or not reqs:
            free = set(range(6)) - {req.row for req in reqs}
            if free and (roll < 0.2 or not reqs):
                reqs.append(Req(random, min(free)))
            retracted_or_new = reqs[-1]
            penalties.prefilled(batch_of([retracted_or_new]))
            retracted_or_new.output_ids.append(random.randrange(VOCABULARY))
        elif roll < 0.45 and len(reqs) > 1:
            reqs.pop(random.randrange(len(reqs)))
        width = random.randint(1, 4)
        drafts = torch.randint(VOCABULARY, (len(reqs), width - 1))
        chains = torch.cat([torch.tensor([[req.output_ids[-1]] for req in reqs]), drafts], 1)
        logits = torch.randn(len(reqs) * width, VOCABULARY)
        added, scales = chain_penalties(reqs, drafts, VOCABULARY, "cpu")
        expected = logits + (0 if added is None else added)
        if scales is not None:
            expected = torch.where(expected < 0, expected * scales, expected / scales)
        penalties.apply(batch_of(reqs), logits, chains)
        torch.testing.assert_close(logits, expected)
        lengths = torch.randint(1, width + 1, (len(reqs),))
        penalties.commit(chains, lengths)
        for req, chain, length in zip(reqs, chains.tolist(), lengths.tolist(), strict=True):
            req.output_ids += [*chain[1:length], random.randrange(VOCABULARY)]
