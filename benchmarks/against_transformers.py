"""Decoding on the CPU in bfloat16: plait beside transformers' `generate`, taking turns in one process."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

import plait

PROMPT, OUTPUT = 128, 128

Generate = Callable[[list[list[int]], int], list[list[int]]]


def with_plait(engine: plait.Engine) -> Generate:
    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        engine.flush_cache()
        params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return [result["output_ids"] for result in engine.generate(input_ids=prompts, sampling_params=params)]

    return generate


def with_transformers(model_path: str) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        both = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens)
        return both[:, ids.shape[1] :].tolist()

    return generate


def rates(generate: Generate, prompts: list[list[int]]) -> tuple[float, float]:
    """Output tokens/s of decoding alone, and of the whole call. A call for one token times the prompt."""
    seconds = []
    for tokens in (1, OUTPUT):
        started = time.perf_counter()
        outputs = generate(prompts, tokens)
        seconds.append(time.perf_counter() - started)
        assert [len(output) for output in outputs] == [tokens] * len(prompts)
    return len(prompts) * (OUTPUT - 1) / (seconds[1] - seconds[0]), len(prompts) * OUTPUT / seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, draw = parser.parse_args(), random.Random(0)
    with plait.Engine(arguments.model_path, dtype="bfloat16", device="cpu", skip_tokenizer_init=True) as engine:
        engines = [with_plait(engine), with_transformers(arguments.model_path)]
        print(f"{arguments.model_path}, {torch.get_num_threads()} threads, median tokens/s")
        print(f"{'requests':<10}{'':<12}{'plait':>8}{'transformers':>14}{'ratio':>7}")
        for requests in (1, 16):
            prompts = [[draw.randrange(100, 10_000) for _ in range(PROMPT)] for _ in range(requests)]
            for generate in engines:
                generate(prompts, 4)
            runs = [[rates(generate, prompts) for generate in engines] for _ in range(arguments.repeats)]
            for column, name in enumerate(("decoding", "whole call")):
                ours, theirs = (statistics.median(run[which][column] for run in runs) for which in (0, 1))
                print(f"{requests:<10}{name:<12}{ours:>8.1f}{theirs:>14.1f}{ours / theirs:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
