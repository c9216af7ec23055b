"""What `plait inspect` found, for a person to read."""

import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from plait.config.routing import has_experts
from plait.config.spec import ModelSpec
from plait.protocol.errors import size_text

Rows = Iterator[tuple[str, str]]

_LABEL, _WIDTH = 14, 100
_LAYERS_A_LINE = 80


def report(name: str, spec: ModelSpec, found: dict[str, Any]) -> str:
    plan = found["plan"]
    sections = [name, _table(_facts(found)), _stack(spec, found), _table(_served(found)), _table(_memory(spec, plan))]
    return "\n\n".join(sections)


def _table(rows: Rows) -> str:
    options: dict[str, Any] = {"subsequent_indent": " " * _LABEL, "break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(text, _WIDTH, initial_indent=label.ljust(_LABEL), **options) for label, text in rows)


def _facts(found: dict[str, Any]) -> Rows:
    plan, media = found["plan"], [kind for kind in ("images", "audio") if found["media"][kind]]
    yield "architecture", found["architecture"]
    yield "task", found["task"] + f"; it also takes {' and '.join(media)}, but plait serves only text" * bool(media)
    active = f", of which a token takes {_count(plan['active_parameters'])}" if found["experts"] else ""
    yield "parameters", f"{_count(plan['parameters'])}{' in the language model' * bool(media)}{active}"
    yield "dtype", found["dtype"] + ", with a cache in fp8" * (found["kv_cache_dtype"] == "fp8")
    if details := found["quantization_details"]:
        yield "quantization", _quantization(details)
    yield "context", f"{found['context_length']:,} tokens"
    yield "width", f"{found['hidden_size']:,}, with a vocabulary of {found['vocab_size'] or 0:,}"
    yield from _attention(found)
    if experts := found["experts"]:
        yield "experts", f"{experts['chosen']} of {experts['count']}, each {experts['width']:,} wide"
    if prediction := found["prediction"]:
        yield "drafting", f"multi-token prediction layers: {prediction['layers']}"
    if dimensions := found["dimensions"]:
        yield "dimensions", "any, up to the width" if dimensions is True else ", ".join(map(str, dimensions))
    if found["eos_token_ids"]:
        yield "stop tokens", ", ".join(map(str, found["eos_token_ids"]))
    if found["sampling_defaults"]:
        yield "sampling", ", ".join(f"{key} {value}" for key, value in found["sampling_defaults"].items())


def _quantization(details: dict[str, Any]) -> str:
    parts = {
        "{} bits": details["bits"],
        "groups of {}": not details["block"] and details["group_size"],
        "blocks of {}": " x ".join(map(str, details["block"])),
        "experts in {}": details["experts"],
        "a cache in {} is suggested": details["cache"],
        "at load": details["at_load"],
    }
    return ", ".join([details["method"], *(form.format(value) for form, value in parts.items() if value)])


def _attention(found: dict[str, Any]) -> Rows:
    latent, spans = found["latent"], {"sliding": found["sliding_window"], "chunked": found["chunk_size"]}
    for index, heads in enumerate(found["heads"]):
        kind, sizes = heads["layers"], "/".join(map(str, dict.fromkeys((heads["key_dim"], heads["value_dim"]))))
        stored = f"a latent of {latent['rank'] + latent['rotary_dim']}" if latent else f"{heads['kv']} for K and V"
        text = f"{kind}{f' over {spans[kind]:,} tokens' if kind in spans else ''}: "
        text += f"{heads['query']} heads of {sizes}, {stored}"
        text += ", sinks" * (kind in found["sinks"]) + ", bidirectional" * (not found["causal"])
        yield "" if index else "attention", text
    if indexer := latent and latent["indexer"]:
        yield "", f"sparse: {indexer['picks']:,} tokens, picked in {sum(indexer['present'])} layers"


def _stack(spec: ModelSpec, found: dict[str, Any]) -> str:
    """A row for each kind of block, with a mark under each layer that has one."""
    own, borrowed, absent = "█▒·" if "utf" in (sys.stdout.encoding or "").lower() else "#+."
    kinds, borrowing = found["layer_kinds"], found["borrowing_layers"]
    rows = {kind: [absent] * len(kinds) for kind in dict.fromkeys(kinds)}
    for layer, kind in enumerate(kinds):
        rows[kind][layer] = borrowed if layer in borrowing else own
    if found["experts"] and "moe" not in rows:
        rows["experts"] = [own if has_experts(spec.fields, layer) else absent for layer in range(len(kinds))]
    lines = []
    for first in range(0, len(kinds), _LAYERS_A_LINE):
        shown = range(first, min(first + _LAYERS_A_LINE, len(kinds)))
        lines.append(("layer".ljust(_LABEL) + "".join(f"{layer:<10}" for layer in shown[::10])).rstrip())
        for row, cells in rows.items():
            total = f"  {len(cells) - cells.count(absent)}" if shown.stop == len(kinds) else ""
            lines.append(f"{row:<{_LABEL}}{''.join(cells[first : shown.stop])}{total}")
    notes = [f"{borrowed} reads another layer's cache"] * bool(borrowing)
    notes += [f"each layer attends {spec.blocks} times"] * (spec.blocks > 1)
    return "\n".join(lines + [" " * _LABEL + note for note in notes])


def _served(found: dict[str, Any]) -> Rows:
    served = found["served"]
    if served["by"] is None:
        yield "served", f"no. {served['reason']}"
        return
    how = "natively, " if served["by"] == "native" else "through the transformers fallback, which checks it at start: "
    shorter, raisable = served["context_length"] < found["context_length"], served["by"] == "native"
    limit = f". Its rope type shortens the context to {served['context_length']:,} tokens" * shorter
    limit += ", unless --context-length asks for more" * (shorter and raisable)
    yield "served", f"{how}{served['reason']}{limit}"


def _memory(spec: ModelSpec, plan: dict[str, Any]) -> Rows:
    each, length = f" on each of {plan['tp_size']} GPUs" * (plan["tp_size"] > 1), f"{plan['context_length']:,} tokens"
    yield (
        "weights",
        f"{'about ' * (spec.family is None or bool(spec.quantization))}{size_text(plan['weight_bytes'])}{each}",
    )
    if plan["sequence_bytes"]:
        yield "state", f"{size_text(plan['sequence_bytes'])}{each}, for a sequence of {length}"
        growth = f"one more token adds {size_text(spec.split(plan['tp_size']).kv_bytes_per_token)}"
        yield "", growth if plan["state_is_whole"] else "and a compressed history, which plait cannot size"
    if (fit := plan["fit"]) is None:
        yield "", "Give --gpu to see whether it fits, and how fast it can go."
        return
    cache = f", of which the cache gets {size_text(fit['cache_bytes'])}" * bool(fit["cache_bytes"])
    yield "GPU", f"{fit['gpu']['name']}: {size_text(fit['gpu']['bytes'])}{cache}"
    if fit["host_bytes"]:
        yield "", f"{size_text(fit['host_bytes'])} of the weights are lookup tables, which stay in host memory"
    if fit["longest"] and not plan["state_is_whole"]:
        yield "fits", "the weights do; how many sequences, plait cannot say"
    elif fit["fits"]:
        yield "fits", "yes" + (f": {fit['sequences']:,} at once, of {length} each" if fit["sequences"] else "")
    elif fit["longest"]:
        yield "fits", f"not at {length}, but with --context-length {fit['longest']} or less"
    else:
        yield "fits", "no: the weights and a step's working space leave no room for a cache"
    if fit["longest"] and plan["first_token_bytes"]:
        yield from _speed(plan, fit, length)


def _speed(plan: dict[str, Any], fit: dict[str, Any], length: str) -> Rows:
    rate = fit["gpu"]["bytes_per_second"]

    def limit(which: str) -> str:
        return f"{(rate or 1e12) / plan[f'{which}_token_bytes']:,.0f} tokens/s"

    yield (
        "speed limit",
        f"at {rate / 1e9:,.0f} GB/s:" if rate else "for each 1,000 GB/s (--bandwidth gives the card's):",
    )
    yield "", f"{limit('first')} for one short sequence"
    if fit["fits"] and plan["state_is_whole"]:
        yield "", f"{limit('last')} for one of {length}"
        if (fit["sequences"] or 0) > 1:
            yield "", f"{limit('batched')} for {fit['sequences']:,} of those together"


def _count(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:,.1f}M"
