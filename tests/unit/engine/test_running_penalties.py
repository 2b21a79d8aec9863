"""Counts on the device against penalties worked out afresh from each request's whole output."""

from random import Random
from types import SimpleNamespace

import torch

from spectre_runtime.engine.target.penalties import RunningPenalties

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
        reqs=list(reqs),
        req_pool_indices_cpu=rows,
        seq_lens=torch.tensor(lengths),
        sampling_info=SimpleNamespace(has_penalties=True),
    )


def penalised(req, drafts, logits):
    params, output, result = req.sampling_params, req.output_ids + drafts, []
    for token, logit in enumerate(logits):
        if token in output:
            logit -= params.frequency_penalty * output.count(token) + params.presence_penalty
            logit *= params.repetition_penalty ** (1 if logit < 0 else -1)
        is_banned = token in (0, 5) and len(output) < params.min_new_tokens
        result.append(-torch.inf if is_banned else logit)
    return result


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
            penalties.prefilled(batch := batch_of([retracted_or_new]))
            info, logits = batch.sampling_info, torch.randn(VOCABULARY)
            added, scales = logits + info.acc_additive_penalties[0], info.acc_scaling_penalties
            scales = 1 if scales is None else scales[0]
            expected = penalised(retracted_or_new, [], logits.tolist())
            actual = torch.where(added < 0, added * scales, added / scales)
            torch.testing.assert_close(actual, torch.tensor(expected))
            retracted_or_new.output_ids.append(random.randrange(VOCABULARY))
        elif roll < 0.45 and len(reqs) > 1:
            reqs.pop(random.randrange(len(reqs)))
        width = random.randint(1, 4)
        drafts = torch.randint(VOCABULARY, (len(reqs), width - 1))
        chains = torch.cat([torch.tensor([[req.output_ids[-1]] for req in reqs]), drafts], 1)
        logits = torch.randn(len(reqs) * width, VOCABULARY)
        rows = iter(logits.tolist())
        expected = torch.tensor(
            [
                penalised(req, chain[:end], next(rows))
                for req, chain in zip(reqs, drafts.tolist(), strict=True)
                for end in range(width)
            ]
        )
        penalties.apply(batch_of(reqs), logits, chains)
        torch.testing.assert_close(logits, expected)
        lengths = torch.randint(1, width + 1, (len(reqs),))
        penalties.commit(chains, lengths)
        for req, chain, length in zip(reqs, chains.tolist(), lengths.tolist(), strict=True):
            req.output_ids += [*chain[1:length], random.randrange(VOCABULARY)]
