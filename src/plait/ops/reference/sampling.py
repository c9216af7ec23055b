"""From logits to tokens. `scores` is [samples, vocabulary]; `places` is [2, samples], their rows and positions.

`penalize`, `bias` and `logprobs` read no device value on the host, so any back end can use them.
"""

from typing import TypeVar

import torch
from torch import Tensor

from plait.ops.types import Biases, Masks, Table

MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97  # multipliers of a 32-bit hash with very low bias
LOWEST_LOGPROB = -9999.0  # stands in for minus infinity and NaN, which JSON cannot carry
_WORD = 0xFFFFFFFF
_Words = TypeVar("_Words", int, Tensor)


def penalize(scores: Tensor, places: Tensor, table: Table, longest: int, ancestors: Tensor | None) -> Tensor:
    """Repetition counts the prompt and the output; frequency and presence count the output.

    In a tree, `ancestors` has a bit for each node on the way to the sample's, from the root on.
    """
    rows, positions = places
    slots = torch.arange(min(longest, table.tokens.shape[1]), device=scores.device)
    known = slots <= positions[:, None]
    if ancestors is not None:
        nodes = slots - (table.lengths[rows, None] - 1)
        known = (nodes <= 0) | (ancestors[:, None] >> nodes.clamp(0, 63) & 1).bool()
    history = torch.where(known, table.tokens[:, : len(slots)][rows], 0).long()
    generated = known & (slots >= table.prompt_lengths[rows, None])
    scores = scores.float()
    seen = torch.zeros_like(scores).scatter_add_(1, history, known.float()) > 0
    counts = torch.zeros_like(scores).scatter_add_(1, history, generated.float())
    factor = table.repetition_penalty[rows, None]
    scores = torch.where(seen, torch.where(scores > 0, scores / factor, scores * factor), scores)
    return scores - counts * table.frequency_penalty[rows, None] - (counts > 0) * table.presence_penalty[rows, None]


def bias(scores: Tensor, places: Tensor, table: Table, biases: Biases) -> Tensor:
    applies = _output_index(places, table)[biases.samples] < biases.until
    added = torch.where(applies, biases.values, 0.0)
    return scores.float().index_put((biases.samples, biases.tokens), added, accumulate=True)


def mask(scores: Tensor, masks: Masks) -> Tensor:
    bits = (
        masks.allowed[masks.rows[: len(scores)], :, None] >> torch.arange(32, dtype=torch.int32, device=scores.device)
        & 1
    )
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


def cutoff(scores: Tensor, places: Tensor, table: Table) -> Tensor:
    """The lowest score that survives top-k, then top-p of what is left, then min-p: [samples]. Ties survive."""
    floors = torch.full((len(scores),), -torch.inf, dtype=torch.float32, device=scores.device)
    for sample, row in enumerate(places[0].tolist()):
        temperature, top_k, top_p = table.temperature[row], int(table.top_k[row]), float(table.top_p[row])
        if temperature == 0:
            continue
        kept = _clean(scores[sample])
        if 0 < top_k < len(kept):
            kept = kept[kept >= kept.topk(top_k).values[-1]]
        if top_p < 1:
            kept = kept.sort(descending=True).values
            mass = (kept.double() / temperature).softmax(0).cumsum(0)
            kept = kept[: int((mass < top_p).sum()) + 1]
        floors[sample] = torch.maximum(kept.min(), kept.max() + temperature * table.min_p[row].log())
    return floors


def sample(scores: Tensor, places: Tensor, table: Table, floors: Tensor | None) -> Tensor:
    """The token with the highest score / temperature + Gumbel noise, among those at or above the floor."""
    scores = _clean(scores)
    tokens = scores.argmax(1).int()
    rows, indices = places[0], _output_index(places, table)
    for sample in table.temperature[rows].nonzero()[:, 0].tolist():
        row, row_scores = rows[sample], scores[sample]
        if floors is None:
            ids = torch.arange(len(row_scores), device=scores.device)
        else:
            ids = (~(row_scores < floors[sample])).nonzero()[:, 0]
        noise = gumbel(int(table.seed_low[row]), int(table.seed_high[row]), int(indices[sample]), ids)
        tokens[sample] = ids[(row_scores[ids] / table.temperature[row] + noise).argmax()]
    return tokens


def perturb(scores: Tensor, places: Tensor, table: Table) -> Tensor:
    """What `sample` takes the highest of, with no floor."""
    scores, ids = _clean(scores), torch.arange(scores.shape[1], device=scores.device)
    for sample, (row, index) in enumerate(zip(places[0], _output_index(places, table).tolist(), strict=True)):
        if temperature := table.temperature[row]:
            noise = gumbel(int(table.seed_low[row]), int(table.seed_high[row]), index, ids)
            scores[sample] = scores[sample] / temperature + noise
    return scores


def gumbel(seed_low: int, seed_high: int, index: int, ids: Tensor) -> Tensor:
    """Noise that depends on the seed, the output index and the token id, and on nothing else."""
    first = _mix(seed_low + _mix(index + 1))
    second = _mix(seed_high ^ _mix(first + index))
    bits = _mix(_mix(ids + first) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    # Small uniforms, which float32 holds finely, give the large noise that lets a rare token win.
    return -(-(-uniform).log1p()).log()


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Log-probabilities of `tokens` [samples, wanted] and then of the `top` likeliest; and the latter's ids."""
    values = logits.log_softmax(1, dtype=torch.float32).nan_to_num_(LOWEST_LOGPROB, 0.0, LOWEST_LOGPROB)
    best = values.topk(top)
    return torch.cat([values.gather(1, tokens.long()), best.values], dim=1), best.indices


def _clean(scores: Tensor) -> Tensor:
    return scores.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)


def _output_index(places: Tensor, table: Table) -> Tensor:
    return places[1] + 1 - table.prompt_lengths[places[0]]


def _mix(x: _Words) -> _Words:
    x = x & _WORD
    x = (x ^ x >> 16) * MIX_FIRST & _WORD
    x = (x ^ x >> 15) * MIX_SECOND & _WORD
    return x ^ x >> 15
