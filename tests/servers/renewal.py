"""Stands in for a target, to see that new passages reach a real drafter's KV."""

import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import Drafts, Hello, Order, Sync, Update
from spectre_runtime.link.transport.sockets import TargetSockets
from tests.servers.harness import eventually
from tests.servers.reference import random_prompts


def assert_renewal_drafts_as_a_fresh_sequence(server, drafter_folder, length):
    tokenizer = read_vocabulary(SimpleNamespace(name="", folder=drafter_folder)).fingerprint()
    old, new, end = (prompt[:length] for prompt in random_prompts(3, length, below=1000))
    rounds, hello = count(1), Hello(tokenizer, 1 << 20, 0, [])

    def ask(*updates):
        sync = Sync(next(rounds), list(updates), Order(wait=True))
        link.send(0, wire.encode(sync))
        replies = (wire.decode_for_target(frame) for _ in range(99) for _, frame in link.receive(1))
        current = (r for r in replies if isinstance(r, Drafts) and r.round == sync.round)
        full = (r for r in current if len(r.drafts) == len(updates))
        return [draft.chains[0].tokens for draft in next(full).drafts]

    with closing(TargetSockets([server.status().drafters[0].endpoint], None)) as link:
        eventually(lambda: link.send(0, wire.encode(hello)) or link.receive(0.1), "it greets")
        ask(*(Update(n, 0, start + end[:2], 0) for n, start in enumerate((old, old, new))))
        base = length + 2
        ask(Update(0, base, [], 3), Update(1, base, [], 3, new_start=new), Update(2, base, [], 3))
        time.sleep(2.0)  # it prefills between rounds, and sends no word of that
        kept, renewed, fresh = ask(*(Update(n, base, end[2:4], 4) for n in range(3)))
        hello.parting = True
        link.send(0, wire.encode(hello))
        server.await_empty_kv()
    assert renewed == fresh != kept
