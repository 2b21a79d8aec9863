"""Sampling noise that a target shares with whatever drafts for it.

A sample is the token with the best log-probability plus Gumbel noise, which is a hash of the
request's seed, the token's place in the answer and its id. A drafter that adds that noise to its
own logits mostly picks the same token. The answer depends on the seed and the target alone, so no
choice among drafts can bias it.

Top-k, top-p and min-p need no sort. If they rule the best token out, they rule out every less
likely one too, so the draw is repeated among the likelier ones, with the same noise.
"""
