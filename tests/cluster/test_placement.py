"""The choice of a replica, without Ray."""

import pickle
from collections import Counter

import pytest

from plait.cluster.placement import Placement, Ticket, marks_of

REPLICAS = ["a", "b", "c"]
SYSTEM = "Be brief. " * 300


def turns(user, count):
    """They end with the user's."""
    roles = ["user", "assistant"] * count
    return [{"role": role, "content": f"{user} says {n}. " * 12} for n, role in enumerate(roles[:-1])]


def text(user, count):
    return SYSTEM + "".join(turn["content"] for turn in turns(user, count))


def as_claude_code(user, count):
    """Its billing line changes with every call, and its last turn alone is a block that asks for caching."""
    *earlier, last = turns(user, count)
    block = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
    system = [f"x-anthropic-billing-header: {user}{count}", SYSTEM]
    return {
        "system": [{"type": "text", "text": part} for part in system],
        "messages": [*earlier, {"role": "user", "content": [block]}],
    }


BODIES = {
    "chat": lambda *turn: {"messages": [{"role": "system", "content": SYSTEM}, *turns(*turn)]},
    "completions": lambda *turn: {"prompt": text(*turn)},
    "generate": lambda *turn: {"text": text(*turn)},
    "ids": lambda *turn: {"input_ids": list(text(*turn).encode())},
    "responses": lambda *turn: {"instructions": SYSTEM, "input": turns(*turn)},
    "anthropic": as_claude_code,
}


def place(placement, body, replicas=REPLICAS, done=True):
    ticket = Ticket(marks_of(body))
    first, *others = placement.rank(ticket, replicas)
    assert sorted([first, *others]) == replicas
    ticket.done = done
    return first


@pytest.mark.parametrize("protocol", BODIES)
def test_conversations_stay_put_and_spread_though_they_share_a_system_prompt(protocol):
    placement, body = Placement(), BODIES[protocol]
    homes = {user: place(placement, body(user, 1)) for user in range(30)}
    assert all(8 <= Counter(homes.values())[replica] <= 12 for replica in REPLICAS)
    for count in range(2, 6):
        assert {user: place(placement, body(user, count)) for user in reversed(homes)} == homes


@pytest.mark.parametrize("field", ["prompt", "text", "input_ids"])
@pytest.mark.parametrize("step", [3, 10, 60])
@pytest.mark.parametrize("opening", ["{user} wrote this. " * 50, SYSTEM + "{user}:", "{user}:"], ids=range(3))
def test_raw_prompts_that_grow_by_short_turns_stay_put(field, step, opening):
    def body(user, count):
        prompt = opening.format(user=user) + ("And then? " * 99)[: step * count]
        return {field: list(prompt.encode()) if field == "input_ids" else prompt}

    placement = Placement()
    homes = {user: place(placement, body(user, 0)) for user in range(8)}
    assert set(homes.values()) == set(REPLICAS)
    for count in range(1, 12):
        assert {user: place(placement, body(user, count)) for user in reversed(homes)} == homes


def test_a_ticket_does_not_carry_the_prompt_to_the_replica():
    ticket = Ticket(marks_of({"prompt": SYSTEM}), choices=3)
    assert pickle.loads(pickle.dumps(ticket)) == Ticket(choices=3) and ticket.marks


def test_a_burst_is_spread_before_any_of_it_has_been_sent():
    placement = Placement()
    assert Counter(place(placement, {}, done=False) for _ in range(30)) == dict.fromkeys(REPLICAS, 10)


def test_a_hot_prompt_spills_over():
    placement = Placement()
    chosen = [place(placement, {"prompt": SYSTEM}, done=False) for _ in range(300)]
    assert chosen[:9] == ["a"] * 8 + ["b"] and min(Counter(chosen)[replica] for replica in REPLICAS) >= 70


@pytest.mark.parametrize(("running", "kept"), [(1, 1), (2, 2), (256, 8)])
def test_no_request_waits_beside_an_idle_replica(running, kept):
    placement = Placement(max_running_requests=running)
    assert [place(placement, {"prompt": SYSTEM}, done=False) for _ in range(kept + 1)] == ["a"] * kept + ["b"]


def test_a_conversation_moves_once_when_its_replica_leaves():
    placement, body = Placement(), BODIES["chat"]
    assert place(placement, body(0, 1)) == "a"
    assert place(placement, body(0, 2), ["b", "c"]) == place(placement, body(0, 3)) == "b"


def test_a_replica_that_refused_comes_last():
    placement, body = Placement(), {"prompt": SYSTEM}
    home = place(placement, body)
    assert placement.rank(Ticket(marks_of(body), refused_by={home}), REPLICAS)[-1] == home


def test_a_salt_makes_another_prompt():
    assert not set(marks_of({"prompt": SYSTEM})) & set(marks_of({"prompt": SYSTEM, "cache_salt": "mine"}))


def test_memory_is_bounded_and_a_live_conversation_is_remembered():
    placement, body = Placement(capacity=100), BODIES["chat"]
    home = place(placement, body(0, 1))
    for count in range(2, 40):
        for other in range(4):
            place(placement, {"prompt": f"{count} {other} " * 100})
        assert place(placement, body(0, count)) == home
    assert len(placement._seen) == 100 and len(placement._open) == 1
    assert len(marks_of({"prompt": "x" * 5_000_000})) == 8192


@pytest.mark.parametrize("value", [None, 5, [], [[]], [1, {"a": None}], {"content": 1.5}, [None, "\ud800"]])
def test_a_malformed_body_is_placed_all_the_same(value):
    assert place(Placement(), dict.fromkeys(("messages", "prompt", "system"), value)) == "a"
