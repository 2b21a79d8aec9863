"""What drafts gain by following the sample. It counts tokens, and times nothing.

`pair` samples the default target's answers with transformers and the engine's noise, and asks the
drafter for both kinds of draft at every token. `identical` serves one model as target and drafter.

Run from a clone: python -m benchmarks.sampled_drafts pair
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from spectre_runtime.engine.noise.host import HostNoise
from spectre_runtime.measure.dataset import RowSelection, read_dataset
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.request import Sampling
from tests.servers.harness import at_once, deployment

TARGET, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))


@torch.no_grad()
def agreements(prompts: list[Prompt], settings: Sampling, length: int) -> list[torch.Tensor]:
    """For each answer, [2, tokens]: whether the greedy draft was right, and the noisy one."""
    tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
    batch = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    models = [
        (AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), DynamicCache())
        for name in (TARGET, DRAFTER)
    ]
    noise, rows = HostNoise(), torch.arange(len(prompts))
    for row in range(len(prompts)):
        noise.assign(row, settings._replace(seed=settings.seed + row))
    fed, mask, hits, ends = batch["input_ids"], batch["attention_mask"], [], []
    for place in range(length):
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, -fed.shape[1] :]}
        target, drafter = (
            model(fed, **inputs, past_key_values=cache, logits_to_keep=1).logits[:, 0].float()
            for model, cache in models
        )
        at = torch.full_like(rows, place)
        tokens = noise.sample((target / settings.temperature).softmax(1), rows, at).long()
        drafts = torch.stack([drafter.argmax(1), noise.top_tokens(drafter, rows, at)[:, 0].long()])
        hits.append(drafts == tokens)
        ends.append((tokens == tokenizer.eos_token_id) | (place == length - 1))
        fed, mask = tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
    lengths = torch.stack(ends).int().argmax(0) + 1
    return [own[:, :n] for own, n in zip(torch.stack(hits, 2).unbind(1), lengths, strict=True)]


def rounds_for(hits: list[bool], drafts: int) -> int:
    rounds, done = 0, 1  # the prefill gives the first token
    while done < len(hits):
        done += [*hits[done : done + drafts], False].index(False) + 1
        rounds += 1
    return rounds


def pair(prompts: list[Prompt], settings: Sampling, length: int) -> None:
    answers = agreements(prompts, settings, length)
    tokens = sum(answer.shape[1] - 1 for answer in answers)
    greedy, noisy = torch.cat(answers, 1).float().mean(1).tolist()
    print(f"Of {tokens} tokens, greedy drafts match {greedy:.1%} and noisy ones {noisy:.1%}.")
    for drafts in (3, 7):
        greedy, noisy = (
            tokens / sum(rounds_for(answer[kind].tolist(), drafts) for answer in answers)
            for kind in range(2)
        )
        gain = noisy / greedy - 1
        print(f"{drafts} drafts: {greedy:.2f} tokens a round become {noisy:.2f} ({gain:+.1%}).")


def identical(prompts: list[Prompt], settings: Sampling, length: int, flags: list[str]) -> None:
    options = {"temperature": settings.temperature, "top_p": settings.top_p}
    extra = {"top_k": settings.top_k}
    with deployment("--target", DRAFTER, "--draft", DRAFTER, *flags) as server:
        for mode, gamma in (("serial", 2), ("serial", 4), ("ordinary", 4)):
            before = server.status().totals
            with server.speculating(mode, gamma=gamma):
                at_once(lambda prompt: server.chat(prompt, length, extra, **options), prompts, 8)
            after = server.status().totals
            drafted, accepted = after.drafted - before.drafted, after.accepted - before.accepted
            print(f"{mode}, γ={gamma}: {accepted / drafted:.1%} of {drafted} drafts accepted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `spectre up`.")
    parser.add_argument("case", choices=["pair", "identical"])
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--top-k", type=int, default=1 << 30)
    parser.add_argument("--answers", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=96, help="of each answer, at most")
    parser.add_argument("--seed", type=int, default=0, help="of the first answer, in `pair`")
    options, flags = parser.parse_known_args()
    known = read_dataset(Path("mixed"), RowSelection()).prompts
    prompts = [known[n % len(known)] for n in range(options.answers)]
    settings = Sampling(options.seed, options.temperature, options.top_k, options.top_p, 0.0)
    if options.case == "pair":
        pair(prompts, settings, options.tokens)
    else:
        identical(prompts, settings, options.tokens, flags)


if __name__ == "__main__":
    main()
