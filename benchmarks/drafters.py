"""Drafters beside plain decoding, with real weights, one request at a time.

    python benchmarks/drafters.py --draft-model HuggingFaceTB/SmolLM2-135M-Instruct

The engines take turns on each prompt, in one process. Rates include the prompt, and the prefix cache is off.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import plait

_LETTER = """Dear Ms Hale,

Thank you for your letter of the third of March. The orchard has come through the winter better than we had feared. \
The north wall lost a few stones in the January storm, and two of the oldest pear trees will have to be felled, but \
the apples are in good health and the bees have already begun to fly on warm afternoons.

We expect the first blossom in the middle of April. If you would like to visit then, the cottage by the lower gate \
will be free, and we should be glad to meet you at the station. Please bring strong boots, because the lane is still \
deep in mud, and a warm coat for the evenings.

With best wishes,
The Orchard Committee"""
_CODE = '''def summarize(orders):
    """Return the total, the mean and the largest of the paid orders."""
    total = 0
    count = 0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        amount = order["price"] * order["quantity"]
        total += amount
        count += 1
        if largest is None or amount > largest:
            largest = amount
    if count == 0:
        return {"total": 0, "mean": None, "largest": None}
    return {"total": total, "mean": total / count, "largest": largest}'''
TASKS = {
    "editing": [
        f"Repeat this letter word for word, but change April to May.\n\n{_LETTER}",
        f"Rename the variable `count` to `paid` in this function. Give the whole function.\n\n```python\n{_CODE}\n```",
    ],
    "open-ended": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Why is the sky blue by day and red at sunset? Explain it to a curious child.",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--tokens", type=int, default=192, help="the most in a reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    drafters: dict[str, dict[str, Any]] = {"none": {}, "lookup": {"speculative_algorithm": "NGRAM"}}
    if given.draft_model:
        drafters["draft model"] = {"speculative_draft_model_path": given.draft_model}
    drafters |= {f"{name}, 4 steps": {**own, "speculative_num_steps": 4} for name, own in drafters.items() if own}
    params = {"temperature": given.temperature, "max_new_tokens": given.tokens, "seed": 0}

    with ExitStack() as stack:
        common = {"max_total_tokens": 2048, "disable_radix_cache": True}
        engines = {
            name: stack.enter_context(plait.Engine(given.model, **common, **own)) for name, own in drafters.items()
        }
        for engine in engines.values():
            engine.generate("Hello", {"max_new_tokens": 2})
        for task in given.tasks:
            rates, replies = defaultdict(list), {}
            for _ in range(given.repeats):
                seconds, replies = defaultdict(float), defaultdict(list)
                for prompt in TASKS[task]:
                    for name, engine in engines.items():
                        started = time.perf_counter()
                        replies[name].append(engine.chat([{"role": "user", "content": prompt}], params))
                        seconds[name] += time.perf_counter() - started
                for name, own in replies.items():
                    rates[name].append(sum(len(reply["output_ids"]) for reply in own) / seconds[name])
            for name, own in replies.items():
                report(f"{task}, {name}", rates[name], rates["none"], own, replies["none"])


def report(label: str, rates: list[float], plain_rates: list[float], replies: list[Any], plain: list[Any]) -> None:
    ratios = [rate / other for rate, other in zip(rates, plain_rates, strict=True)]
    tokens = sum(len(reply["output_ids"]) for reply in replies)
    rounds = sum(reply["meta_info"].get("spec_verify_ct", len(reply["output_ids"])) for reply in replies)
    same = sum(reply["output_ids"] == other["output_ids"] for reply, other in zip(replies, plain, strict=True))
    print(
        f"{label:<34}{statistics.median(rates):6.1f} tokens/s, {statistics.median(ratios):.2f} times plain "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {tokens} tokens, {tokens / rounds:.2f} a round; "
        f"{same} of {len(replies)} replies as without",
        flush=True,
    )


if __name__ == "__main__":
    main()
