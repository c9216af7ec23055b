"""What a case of the matrix can choose, and seeded cases that hold every pair of choices between them."""

import random
from itertools import combinations

FALLBACK = "gpt2"
FAMILIES = {  # the tiny checkpoint that stands for each
    "llama-biased": "Llama",
    "mistral": "Mistral",
    "qwen2-mixed": "Qwen2",
    "qwen3": "Qwen3",
    "phi3": "Phi-3",
    "olmo2": "OLMo 2",
    "gemma2": "Gemma 2",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "gemma4-unified": "Gemma 4 Unified",
    "gemma4-moe": "Gemma 4 with experts",
    "jet-nemotron": "Jet-Nemotron",
    "qwen3.5": "Qwen3.5",
    "qwen3.5-moe-multimodal": "Qwen3.5-MoE",
    "qwen3-next": "Qwen3-Next",
    "qwen3-moe": "Qwen3-MoE",
    "mixtral": "Mixtral",
    "gpt-oss": "gpt-oss",
    "glm4-moe": "GLM-4.5",
    "deepseek-v2": "DeepSeek-V2",
    "deepseek-v3": "DeepSeek-V3, Kimi-K2",
    "longcat-lite": "LongCat-Flash",
    FALLBACK: "the fallback (GPT-2)",
}
CHOICES = {  # the first of each but the family is that of a plain run
    "family": tuple(FAMILIES),
    "quantization": (None, "fp8", "int8", "int4"),
    "drafter": (None, "lookup", "sibling", "stranger", "assistant", "built-in"),
    "drafts": (None, "chain", "tree", "adaptive"),
    "logprobs": (None, "output", "prompt"),
    "ranks": (False, True),  # two
    "cache": (False, True),
    "chunks": (False, True),
    "pressure": (False, True),
    "grammar": (False, True),
    "penalties": (False, True),
    "fp8_cache": (False, True),
    "aborts": (False, True),
    "ahead": (False, True),
}
_OWN_DRAFTERS = {
    "assistant": ("gemma4", "gemma4-unified", "gemma4-moe"),
    "built-in": ("qwen3.5", "qwen3.5-moe-multimodal", "qwen3-next", "glm4-moe", "deepseek-v3"),
}
REFUSED = {(FALLBACK, name, value) for name in ("ranks", "quantization") for value in CHOICES[name][1:]}
_CANDIDATES = 30


def possible(case):
    """Of some choices or all. Every rule is about two of them."""
    family, drafter = case.get("family"), case.get("drafter")
    if family and family not in _OWN_DRAFTERS.get(drafter, FAMILIES):
        return False
    if "drafter" in case and "drafts" in case and (drafter is None) != (case["drafts"] is None):
        return False
    lookup_tree = drafter == "lookup" and case.get("drafts") == "tree"
    return not lookup_tree and REFUSED.isdisjoint((family, *choice) for choice in case.items())


def all_pairs():
    choices = [(name, value) for name, values in CHOICES.items() for value in values]
    return [pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0] and possible(dict(pair))]


def pairs_of(case):
    return set(combinations([(name, case[name]) for name in CHOICES], 2))


def draw_cases(seed):
    """For each pair that is still missing, the best of some random cases that have it."""
    draw, missing, cases = random.Random(seed), set(all_pairs()), []
    order = list(CHOICES).index
    for pair in sorted(all_pairs(), key=lambda pair: (order(pair[0][0]), order(pair[1][0]), draw.random())):
        if pair in missing:
            candidates = [_completed(dict(pair), missing, draw) for _ in range(_CANDIDATES)]
            cases.append(max(candidates, key=lambda case: len(pairs_of(case) & missing) - _cost(case)))
            missing -= pairs_of(cases[-1])
    return sorted(cases, key=lambda case: CHOICES["family"].index(case["family"]))


def _completed(case, missing, draw):
    """The largest sets of choices bound the number of cases, so it prefers what the family has not yet had."""
    for name, values in CHOICES.items():
        if name not in case:
            values = [value for value in values if possible(case | {name: value})]
            new = [value for value in values if (("family", case.get("family")), (name, value)) in missing]
            case = case | {name: draw.choice(new or values)}
    return {name: case[name] for name in CHOICES}


def _cost(case):
    """Ranks and mask workers take longest to start."""
    return 0.9 * case["ranks"] + 0.5 * case["grammar"]


def label(case):
    """The choices that differ from a plain run's."""
    words = [name if value is True else f"{name}={value}" for name, value in case.items() if value != CHOICES[name][0]]
    return ",".join([case["family"], *(word for word in words if not word.startswith("family"))])
