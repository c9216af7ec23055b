"""Learns how a model attends, and refuses one that would give other answers on plait than in transformers.

A few tokens run four times. They show that the model's attention is the plain one over the keys that its config
declares, and that nothing else passes between tokens, which is what batching and caching rely on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plait.config.routing import expert_shape
from plait.config.spec import ModelSpec
from plait.config.states import Paged, Windowed
from plait.fallback.hosted import MASKED, OWN, UNMASKED, Hosted
from plait.ops.types import Attend
from plait.protocol.errors import ConfigError
from plait.protocol.limits import SLACK

_TOKENS = 9
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}  # relative, for the median token
_HARMLESS = ("position_ids", "cache_position", "s_aux")  # the tensors among an attention's keywords


@dataclass(frozen=True)
class Findings:
    attends: list[Attend]  # in the order of the calls
    replayable: bool  # as a CUDA graph


@torch.no_grad()
def probe(model: Hosted, spec: ModelSpec, length: int, device: torch.device) -> Findings:
    """For sequences of up to `length` tokens. It leaves the model ready to serve."""
    count = min(_TOKENS, length)
    positions = torch.arange(count, device=device)
    ids = (positions * 7919 + 101) % spec.vocab_size
    if model.embedding.weight.shape[0] < spec.vocab_size or model.embedding(ids).shape[1] != spec.hidden_size:
        raise ConfigError("its embedding has another shape than its vocabulary and width")
    model.attend_by(OWN)
    asked = {"output_hidden_states": True} if spec.task == "embed" else {}
    own = model.whole(input_ids=ids[None], use_cache=False, **asked)

    model.attend_by(MASKED)
    plain = _Plain(spec, length, device)
    hidden = model.hidden(model.embedding(ids), positions, plain)
    if len(plain.attends) != len(plain.states):
        raise ConfigError(f"{len(plain.attends)} of its {len(plain.states)} layers used the outside attention function")

    model.attend_by(UNMASKED)
    spread = positions * ((length - 1) // max(count - 1, 1))
    backwards = _apart(model, ids.flip(0), spread.flip(0))
    with _HostWatch() as watch:  # type: ignore[no-untyped-call]
        forwards = _apart(model, ids, spread)
    if not all(_close(first, second.flip(0), 0.2) for first, second in zip(forwards, backwards, strict=True)):
        raise ConfigError("its tokens affect each other outside attention, or take their positions from their order")

    model.cut_off_head()
    if spec.task == "generate":
        with watch:
            ours, theirs = model.logits(hidden), own.logits[0]
        if ours.shape[1] != spec.vocab_size:
            raise ConfigError(f"it has {ours.shape[1]} logits for a vocabulary of {spec.vocab_size}")
    elif spec.task == "classify":
        ours, theirs = model.whole.score(hidden[-1:]), own.logits
    else:
        ours, theirs = hidden, own.hidden_states[-1][0]
    # A classifier's few logits may be near zero, where rounding is all that there is.
    if not _close(ours, theirs, 1, floor=float(spec.task == "classify")):
        raise ConfigError("its results differ from those with its own attention")
    return Findings(plain.attends, not (watch.needs_host or expert_shape(spec.fields)))


class _Plain:
    """Softmax attention over one sequence, which rounds where transformers' does and notes each call's settings."""

    def __init__(self, spec: ModelSpec, length: int, device: torch.device) -> None:
        self.states = [state for states in spec.layers for state in states]
        self.attends: list[Attend] = []
        self._length = length
        # Empty, since the model does its own turning. Layers with the same table share a step's masks and addresses,
        # so there is one for each shape of cache.
        self._rotary = {
            state: torch.empty(spec.context_length + SLACK, 0, dtype=torch.float32, device=device)
            for state in set(self.states)
        }

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        attend = self._settings(q, k, v, mask, options)
        self.attends.append(attend)
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * attend.scale
        scores = (attend.cap * torch.tanh(scores / attend.cap) if attend.cap else scores).float()
        seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (attend.window or len(q)))
        sinks = scores.new_full((len(scores),), -torch.inf) if attend.sinks is None else attend.sinks
        scores = torch.cat([scores.where(seen, -torch.inf), sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1].to(v.dtype), v).flatten(1)

    def _settings(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Mapping[str, Any]) -> Attend:
        if (index := len(self.attends)) == len(self.states):
            raise ConfigError(f"it attends more often than the {index} times that its config declares")
        state = self.states[index]
        assert isinstance(state, Paged | Windowed)
        declared = (len(q), state.heads, state.head_dim)
        if not k.shape == v.shape == declared or q.dtype != v.dtype:
            raise ConfigError(f"its keys and values are {(*k.shape,)} and {(*v.shape,)}, where {declared} is declared")
        if extra := [name for name, value in options.items() if torch.is_tensor(value) and name not in _HARMLESS]:
            raise ConfigError(f"its attention takes {extra[0]!r}")
        window = state.window if isinstance(state, Windowed) else None
        self._check_mask(mask, window, q.device)
        sinks = options.get("s_aux")
        return Attend(
            scale=float(options.get("scaling") or state.head_dim**-0.5),
            rotary=self._rotary[state],
            reach=1,
            window=window,
            cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.float(),
        )

    def _check_mask(self, rule: Any, window: int | None, device: torch.device) -> None:
        """By what the context's last token sees, and one in the middle."""
        if not callable(rule):
            raise ConfigError("it makes its own attention masks")
        keys = torch.arange(self._length, device=device)
        queries = keys[[self._length // 2, -1], None]
        declared = (keys <= queries) & (keys > queries - (window or self._length))
        if not torch.equal(rule(0, 0, queries, keys), declared):
            span = f"the last {window} tokens" if window else "all earlier tokens"
            raise ConfigError(f"by its config attention layer {len(self.attends)} sees {span}, but its mask differs")


def _apart(model: Hosted, ids: Tensor, positions: Tensor) -> list[Tensor]:
    """Every layer's Q, K and V, and the result, if each token attends to itself alone."""
    seen: list[Tensor] = []

    def alone(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        seen.extend(part.flatten(1) for part in (q, k, v))
        return v[:, :, None].expand(-1, -1, q.shape[1] // v.shape[1], -1).flatten(1).contiguous()

    hidden = model.hidden(model.embedding(ids), positions, alone)
    return [*seen, hidden]


def _close(ours: Tensor, theirs: Tensor, share: float, floor: float = 0) -> bool:
    """The median lets pass a token that rounding has sent to another expert."""
    errors = (ours.float() - theirs.float()).norm(dim=1) / (theirs.float().norm(dim=1) + floor + 1e-20)
    return bool(errors.median() <= share * _TOLERANCE[theirs.dtype])


class _HostWatch(TorchDispatchMode):
    """Notices work that a graph cannot hold: reading a device's value, or copying one of the host's."""

    needs_host = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        waits = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(function.tags)
        self.needs_host |= bool(waits) or "lift_fresh" in str(function) or any(tensor.is_cpu for tensor in tensors)
        return result
