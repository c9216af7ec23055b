import gc
import operator
from dataclasses import replace
from itertools import product

import msgspec
import pytest
import torch

from plait.bench.run import preset_folder
from plait.config.memory import plan_memory
from plait.config.states import Buffer, Paged, Recurrent
from plait.layers.kit import Kit
from plait.ops.reference import REFERENCE
from plait.ops.types import Masks
from plait.protocol.limits import Drafts
from plait.protocol.step import PageCopy, StepPlan
from plait.runner.runner import Runner
from plait.state.arena import Arena
from plait.state.ranks import ALONE
from tests.support.checkpoints import VOCABULARY, greedy, random_ids
from tests.support.cores import OpenEngine, meta
from tests.support.kernels import DEVICE, GPU, ints


def begin(engine, prompt, params):
    engine.submit(prompt, params)
    return engine.core.scheduler.schedule()


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4"])
def test_each_node_of_a_verify_row_sees_only_its_ancestors(tiny, name):
    checkpoint, prompt = tiny(name), random_ids(66)
    engine = OpenEngine(checkpoint.folder)
    plain = engine.runner
    kit = Kit(engine.intake.spec, plain.arena.plan, None, plain.ops, ALONE, plain.device)
    runner = Runner(plain.model, kit, msgspec.structs.replace(plain.limits, drafts=Drafts(depth=3, most=5, branches=2)))
    plan = begin(engine, prompt, greedy(9))
    runner.forward(plan)
    [[root]], [row] = runner.sample().result().tokens, plan.rows

    drafts, parents = [11, 12, 13, 14, 15], [0, 0, 1, 2, 3]
    runner.tables.table.tokens[row, 67:72] = ints(drafts)
    runner.tables.table.parents[row, 1:6] = ints(parents)
    _, hidden, batch = runner.hidden_states(StepPlan(rows=[row], counts=[6], depth=3))
    paths = [[root]]
    for draft, parent in zip(drafts, parents, strict=True):
        paths.append([*paths[parent], draft])
    assert batch.places[1, :6].tolist() == [65 + len(path) for path in paths]
    expected = torch.stack([checkpoint.logprobs(prompt + path)[-1] for path in paths])
    torch.testing.assert_close(runner.model.logits(hidden[:6]).log_softmax(-1).cpu(), expected, atol=1e-3, rtol=0)


def test_a_mask_given_between_forward_and_sample_limits_the_tokens(tiny):
    engine = OpenEngine(tiny().folder)
    engine.runner.forward(begin(engine, [[1, 2], [3]], [greedy(1), {"top_k": 3}]))
    masks = torch.zeros(2, -(-VOCABULARY // 32), dtype=torch.int32, device=DEVICE)
    masks[0, 2], masks[1, 9] = -(2**31), 1 << 3
    assert engine.runner.sample(Masks(masks, torch.arange(2, dtype=torch.int32, device=DEVICE))).result().tokens == [
        [95],
        [291],
    ]


def test_layers_and_recurrent_states_do_not_overlap_in_the_arena():
    state = Recurrent((Buffer((3, 5, 7), "float32"), Buffer((2, 9))))
    plan = plan_memory([[state], [Paged(1, 8)], [state]], "bfloat16")
    arena = Arena(plan, 4, DEVICE)
    pages = {0: plan.groups[0].pages_per_slab, 1: 2 * plan.groups[1].pages_per_slab}
    views = [(stack[:, p.index], pages[p.group]) for [p] in plan.places for stack in arena.stacks(p.group)]
    assert [tuple(view.shape[1:]) for view, _ in views] == [(3, 5, 7), (2, 9), (2, 1, 16, 8), (3, 5, 7), (2, 9)]
    for number, (view, page) in enumerate(views, 1):
        view[page] = number
    snapshot = 3 * plan.groups[0].pages_per_slab
    arena.copy([PageCopy(0, pages[0], snapshot), PageCopy(0, None, pages[0])])
    assert [view[page].unique().tolist() for view, page in views] == [[0], [0], [3], [0], [0]]
    assert [view[snapshot].unique().tolist() for view, page in views if page == pages[0]] == [[1], [2], [4], [5]]


def test_shared_layers_run_only_on_the_tokens_whose_output_is_read(tiny):
    rows = []

    def attention(q, kv, *others):
        rows.append((len(q), kv is not None))
        return REFERENCE.attention(q, kv, *others)

    engine = OpenEngine(tiny("gemma4").folder, replace(REFERENCE, attention=attention), chunked_prefill_size=64)
    engine.generate([random_ids(90), random_ids(20, seed=1)], greedy(1))
    assert rows == [(64, True)] * 2 + [(46, True)] * 2 + [(2, False)] * 2


def test_a_step_with_more_latents_than_a_graph_expands_runs_without_one(tiny, monkeypatch):
    for module in ("config.sizing", "ops.cuda.latent")[: 1 + GPU]:
        monkeypatch.setattr(f"plait.{module}.EXPANDED_KEYS", 200)
    checkpoint, prompt = tiny("deepseek-v3"), random_ids(500)
    engine = OpenEngine(checkpoint.folder, chunked_prefill_size=100, max_running_requests=2)
    checkpoint.assert_greedy(prompt, engine.generate(prompt, greedy(1), return_logprob=True))
    assert engine.runner.limits.graphed_keys == 200 and engine.runner.passes.replays[0] == 2 * GPU


def test_plain_decodes_are_sampled_by_a_graph_to_the_same_tokens(tiny):
    """Log-probabilities need the logits, so a step that wants any samples outside the graph."""
    engine, prompts = OpenEngine(tiny("qwen3").folder), [random_ids(9 + seed, seed) for seed in range(5)]
    params = [greedy(8 + seed, temperature=seed / 2, top_k=(-1, 9)[seed % 2], seed=seed) for seed in range(5)]
    eager = engine.generate(prompts, params, return_logprob=True)
    assert engine.runner.draws.replays == 0
    assert [own["output_ids"] for own in engine.generate(prompts, params)] == [own["output_ids"] for own in eager]
    assert engine.runner.draws.replays == (11 if GPU else 6)  # a CPU records at the first step of each size


REAL_SHAPES = {
    "qwen3-0.6b": {"num_hidden_layers": 4},
    "jet-nemotron-2b": {"num_hidden_layers": 4, "layer_types": ["jet", "attn", "swa", "jet"]},
    "gemma-4-e2b": {"num_hidden_layers": 4, "sliding_window_pattern": 2, "num_kv_shared_layers": 2},
    "qwen3.5-9b": {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 32000},
    "longcat-flash-lite": {
        "num_layers": 1,
        "n_routed_experts": 16,
        "zero_expert_num": 8,
        "ngram_vocab_size_ratio": 0.1,
    },
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 32000},
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "dtype"), [("qwen3-0.6b", "float16"), *product(REAL_SHAPES, ["float32", "bfloat16"])]
)
def test_graphs_and_run_ahead_agree_with_the_reference_path_at_real_shapes(preset, dtype):
    """How far 16 bits stray from float32 depends on the model, so the reference ops' own error is the measure."""
    prompts = [random_ids(5 + 37 * (seed % 20), seed) for seed in range(70)]
    params = [greedy(4 + seed // 2, temperature=seed % 2, top_p=0.9, seed=seed) for seed in range(70)]
    options = {"load_format": "dummy", "json_model_override_args": REAL_SHAPES[preset], "context_length": 2048}
    options |= {"max_total_tokens": 40_000, "chunked_prefill_size": 2048, "max_running_requests": 80}

    def start(ops, dtype):
        gc.collect()
        with preset_folder(preset) as folder:
            return OpenEngine(folder, ops, dtype=dtype, **options)

    engine = start(None, dtype)
    results = engine.generate(prompts, params, return_logprob=True)
    assert min(engine.runner.passes.replays) > 5 and engine.core.overlapped_steps > 20
    del engine
    outputs = [result["output_ids"] for result in results]
    tuned = torch.tensor([entry[0] for entries in meta(results, "output_token_logprobs") for entry in entries])

    def scores(engine):
        texts, starts = map(operator.add, prompts, outputs), [len(prompt) - 1 for prompt in prompts]
        scored = engine.generate(list(texts), greedy(0), return_logprob=True, logprob_start_len=starts)
        assert engine.runner.passes.replays == (0, 0)
        return torch.tensor([entry[0] for entries in meta(scored, "input_token_logprobs") for entry in entries[1:]])

    if dtype == "float32":
        plain = start(REFERENCE, dtype)
        assert (tuned - scores(plain)).abs().max() < 1e-3
        assert [result["output_ids"] for result in plain.generate(prompts, params)] == outputs
        return
    exact = scores(start(REFERENCE, "float32"))
    error, usual = (tuned - exact).abs(), (scores(start(REFERENCE, dtype)) - exact).abs()
    assert usual.mean() < 0.3 and error.mean() < 1.25 * usual.mean() and error.max() < 2 * usual.max()
