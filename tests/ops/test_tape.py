"""A tape gives what running the ops gives, on whatever its buffers hold by then."""

import pytest
import torch

from plait.ops.cpu.memory import Pool
from plait.ops.cpu.tape import Tape, recording
from plait.ops.types import Norm
from tests.support.kernels import packed, randn, tuned

pytestmark = pytest.mark.only("cpu")


def layers(x, weight, between=lambda y: y, count=20):
    ops, norm = tuned(), Norm(weight[1], 1e-6)
    for _ in range(count):
        x = between(ops.linear(x[:, :40], weight[0], norm=norm, residual=x))
    return x


@pytest.fixture
def weight():
    return packed(tuned(), randn(40, 40, scale=0.1)), randn(40)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_replay_is_one_call_and_equal_to_the_bit(weight, threads):
    x, usual = randn(50, 40), torch.get_num_threads()
    with (tape := Tape(pool := Pool())).record():
        out = layers(x, weight)
    assert len(tape.calls) == 1 and sum(map(len, pool._free.values())) <= 3  # twenty layers took turns with them
    for _ in range(5):
        expected = layers(x.copy_(randn(50, 40)), weight)
        torch.set_num_threads(threads)
        tape.replay()
        torch.set_num_threads(usual)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_])
def test_a_tape_pauses_for_a_collective(weight, add):
    x, other_rank, seen = randn(3, 40), randn(3, 40), []

    def reduce(part):
        seen.append(part.clone())
        return add(part, other_rank)

    def run():
        return layers(x, weight, lambda part: tuned().pause(reduce, part), 4)

    with (tape := Tape(Pool())).record():
        out = run()
    x.normal_(), other_rank.normal_()
    tape.replay()
    assert torch.equal(out, run()) and len(tape.calls) == 8
    assert torch.equal(torch.stack(seen[4:8]), torch.stack(seen[8:]))


OUTSIDE_OPS = {
    "mul": lambda y: y * 2,
    "add_": lambda y: y.add_(1),
    "silu": torch.nn.functional.silu,
    "__getitem__": lambda y: y[[1, 0]],
    "__setitem__": lambda y: y.__setitem__(0, 1),
    "flatten": lambda y: y.T.flatten(),
    "tolist": lambda y: y.tolist(),
    "__bool__": lambda y: bool(y[0, 0]),
    "zeros": lambda y: torch.zeros(2, 40),
}


@pytest.mark.parametrize("name", OUTSIDE_OPS)
def test_recording_fails_on_whatever_a_replay_would_leave_out(weight, name):
    x = randn(2, 40)
    with pytest.raises(RuntimeError, match=f"cannot record torch's {name};"), Tape(Pool()).record():
        layers(x, weight, OUTSIDE_OPS[name])
    assert recording() is None
