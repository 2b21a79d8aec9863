"""One drafter, several targets."""

from benchmarks.simulation.language import VOCABULARY, MadeUpDrafter
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.drafter_end import MAX_TARGETS, DrafterEnd
from spectre_runtime.link.protocol.messages import (
    Device,
    DrafterLoad,
    Hello,
    Identity,
    Order,
    Refusal,
    Release,
    Sync,
    Update,
)


def drafter(*targets, kv_cap=10_000, vocabulary=VOCABULARY, express=False):
    model = MadeUpDrafter(0.8, lambda *_: 0.001, kv_cap=kv_cap)
    identity = Identity(1, "m", "", Device("node", ()), 1000, 256, express=express)
    end = DrafterEnd(model, identity, "same", DrafterLoad)
    for target in targets:
        tell(end, target, Hello("same", vocabulary, 0, []))
    return end, model


def tell(end, target, message):
    """The replies that need no step."""
    end.outbox.clear()
    end.receive(target, wire.encode(message), 0.0)
    end.collect_replies()
    return [reply for _, reply in end.outbox]


def asking(round_id, *requests, length=5):
    return Sync(round_id, [Update(n, 0, [n] * length, 3) for n in requests], Order(wait=True))


def work(end):
    end.outbox.clear()
    while end.step(10, may_branch=True):
        end.collect_replies()
    return end.outbox


def test_a_target_cannot_touch_anothers_requests():
    end, _ = drafter(b"a", b"b")
    tell(end, b"a", asking(1, 7))
    tell(end, b"b", Release([7]))
    tell(end, b"b", Hello("same", VOCABULARY, 99, []))
    (reply,) = tell(end, b"b", Sync(1, [Update(7, 5, [1], 3)], Order(wait=True)))
    assert (reply.unknown, reply.drafts) == ([7], [])
    ((target, reply),) = work(end)
    assert (target, [draft.base for draft in reply.drafts]) == (b"a", [5])


def test_a_busy_target_does_not_starve_a_quiet_one():
    end, model = drafter(b"busy", b"quiet")
    model.most_sequences = 4
    tell(end, b"busy", asking(1, *range(40)))
    tell(end, b"quiet", asking(1, 1))
    assert [target for target, _ in work(end)] == [b"quiet", b"busy"]


def test_an_overloaded_drafter_says_so_at_once():
    end, _ = drafter(b"a", kv_cap=100)
    (reply,) = tell(end, b"a", asking(1, 1, length=101))
    assert reply.refused == [1]
    end.admitting = False
    (reply,) = tell(end, b"a", asking(2, 2))
    assert reply.refused == [2]


def test_a_shed_request_is_still_refused_when_the_first_word_of_it_was_lost():
    end, _ = drafter(b"a")
    tell(end, b"a", asking(1, 7))
    work(end)
    assert end.shed()
    (reply,) = tell(end, b"a", Sync(2, [Update(7, 5, [1], 3)], Order(wait=True)))
    assert (reply.refused, reply.unknown) == ([7], [])


def test_each_target_gets_an_equal_share_of_the_cap():
    end, _ = drafter(b"a", b"b", kv_cap=100)
    tell(end, b"a", asking(1, 1, length=10))
    tell(end, b"b", asking(1, 1, 2, length=30))
    refused = {target: reply.refused for target, reply in work(end)}
    assert refused == {b"a": [], b"b": [2]}


def test_an_old_round_is_ignored():
    end, _ = drafter(b"a")
    tell(end, b"a", asking(5, 1))
    tell(end, b"a", asking(4, 2))
    ((_, reply),) = work(end)
    assert (reply.round, [draft.request for draft in reply.drafts]) == (5, [1])


def test_a_chain_stops_before_an_id_that_the_target_lacks():
    end, _ = drafter(b"a", vocabulary=VOCABULARY // 2)
    tell(end, b"a", asking(1, *range(30)))
    ((_, reply),) = work(end)
    chains = [draft.chains[0].tokens for draft in reply.drafts]
    assert {len(chain) for chain in chains} == {0, 1, 2, 3}
    assert max(token for chain in chains for token in chain) < VOCABULARY // 2


def test_the_handshake_checks_tokenizer_version_and_room():
    end, _ = drafter(*(bytes([n]) for n in range(MAX_TARGETS)))
    assert "tokenizer" in tell(end, b"new", Hello("other", 5, 0, []))[0].reason
    assert "already serves" in tell(end, b"new", Hello("same", 5, 0, []))[0].reason
    end.receive(b"new", wire.frame(b"\x90", version=wire.VERSION + 1), 0.0)
    refusal = end.outbox[-1][1]
    assert isinstance(refusal, Refusal)
    assert f"protocol version {wire.VERSION + 1}" in refusal.reason
    assert b"new" not in end.peers


def test_the_drafters_own_clients_get_a_step_after_each_chunk_of_a_long_prompt():
    end, model = drafter(b"a")
    model.prefill_chunk = 100
    tell(end, b"a", Sync(1, [Update(1, 0, [1] * 450, 0)], Order()))
    for held in (100, 200, 300, 400):
        assert end.step(10, may_branch=True) == 10
        assert sum(sequence.length for sequence in model.sequences) == held


def test_a_long_prompt_gives_way_to_another_targets_rounds_but_does_not_starve():
    end, model = drafter(b"a", b"b")
    model.prefill_chunk, prefilled = 100, []
    for number in range(1, 50):
        if number == 3:
            tell(end, b"b", Sync(1, [Update(1, 0, [1] * 300, 0)], Order()))
        end.receive(b"a", wire.encode(asking(number, 1)), 0.0035 * number)  # with no time to spare
        for _ in range(4):  # three for its drafts
            end.step(10, may_branch=True)
            end.collect_replies()
        prefilled.append(sum(s.main.cache.length for s in end.peers[b"b"].streams.values()))
    assert (prefilled[8], prefilled[-1]) == (50, 300)  # after one short chunk to time it
