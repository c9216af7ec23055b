import json
import re
import subprocess
import sys

import pytest

from tests.support.checkpoints import SMOL

SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 6}
SHAPE |= {"vocab_size": 1000, "max_position_embeddings": 8192}


@pytest.fixture
def model(tmp_path):
    def write(architecture="LlamaForCausalLM", **changes):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture], **SHAPE, **changes}))
        return tmp_path

    return write


def test_the_report_has_facts_a_picture_a_verdict_and_a_plan(command, tiny):
    status, output, errors = command("inspect", tiny("gemma4").folder, "--gpu", "rtx 4090")
    assert (status, errors) == (0, "")
    for line in (
        "attention     sliding over 24 tokens: 6 heads of 16, 2 for K and V",
        "sliding       █·▒·  2",
        "full          ·█·▒  2",
        "served        natively, as the family gemma4",
        "fits          yes",
        "speed limit   at 1,008 GB/s",
    ):
        assert f"\n{line}" in output


def test_it_counts_no_sequences_whose_state_it_cannot_size(command, model):
    output = command("inspect", model(compress_ratios=[4] * 6, sliding_window=128), "--gpu", "h100")[1]
    assert "compressed history" in output and "how many sequences, plait cannot say" in output and "adds" not in output


def test_json_has_the_plan_for_the_flags(command, model):
    flags = ("--gpu", "24GB", "--bandwidth", 500, "--tp", 2, "--context-length", 1024, "--quantization", "int8")
    found = json.loads(command("inspect", model(), "--json", *flags)[1])
    plan = found["plan"]
    assert (found["context_length"], found["kv_bytes_per_token"], found["quantization"]) == (1024, 24576, "int8")
    narrow = json.loads(command("inspect", model(), "--json", "--kv-cache-dtype", "fp8")[1])
    assert (found["kv_cache_dtype"], narrow["kv_cache_dtype"], narrow["kv_bytes_per_token"]) == (
        "bfloat16",
        "fp8",
        12288,
    )
    assert plan["sequence_bytes"] == 1024 * 24576 // 2 and plan["fit"]["sequences"] > 1500
    assert plan["tokens_per_second"]["first"] == pytest.approx(500e9 / plan["weight_bytes"], rel=0.01)


@pytest.mark.parametrize(
    ("architecture", "changes", "flags", "by", "reason"),
    [
        ("Qwen3Model", {}, (), "native", "qwen3"),
        ("LlamaForCausalLM", {}, ("--model-impl", "transformers"), "transformers", "model_impl asks"),
        ("LlamaForCausalLM", {"hidden_act": "relu2"}, (), "transformers", "activation 'relu2'"),
        ("GPTNeoXForCausalLM", {}, (), "transformers", "no layers of its own"),
        ("CpmAntForCausalLM", {}, (), None, "does not accept an outside attention function"),
        ("NovelForCausalLM", {}, (), None, "transformers has no such class"),
        ("NovelForCausalLM", {"auto_map": {"AutoModel": "a.B"}}, (), None, "only with trust_remote_code"),
        ("NovelForCausalLM", {"auto_map": {"AutoModel": "a.B"}}, ("--trust-remote-code",), "transformers", "no layers"),
        ("LlamaForCausalLM", {"quantization_config": {"quant_method": "novel"}}, (), None, "quantized with 'novel'"),
        ("MixtralForCausalLM", {}, (), None, "has no .*'num_local_experts'"),
    ],
)
def test_it_says_how_a_model_is_served_and_why(command, model, architecture, changes, flags, by, reason):
    folder = model(architecture, **changes)
    served = json.loads(command("inspect", folder, "--json", *flags)[1])["served"]
    assert served["by"] == by and re.search(reason, served["reason"])
    verdict = {"native": "natively", "transformers": "through the transformers fallback", None: "no."}[by]
    assert f"served        {verdict}" in command("inspect", folder, "--gpu", "1GB", *flags)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gpu", "h1000"), "did you mean 'H100'"),
        (("--gpu", "0GB"), "Unknown GPU"),
        (("--gpu", "l4", "--bandwidth", "nan"), "bandwidth cannot be nan"),
        (("--bandwidth", 5), "give --gpu too"),
        (("--tp-size", 3), "tp_size 3 cannot split the model's 32 query heads and 8 KV heads"),
        (("--context-length", 9000), "9000 is more than the 8192"),
        (("--model", "other"), "Two models"),
    ],
)
def test_bad_flags_get_one_line(command, model, flags, message):
    status, output, errors = command("inspect", model(), *flags)
    assert (status, output, errors.count("\n")) == (1, "", 1) and message in errors


def test_it_imports_no_torch_and_runs_no_code_even_if_trusted(model):
    folder = model("NovelForCausalLM", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    (folder / "own.py").write_text("raise SystemExit('ran')")
    script = "import sys; from plait.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, "inspect", folder, "--gpu", "h100", "--trust-remote-code"]
    output = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert "speed limit" in output and not {"torch", "transformers", "numpy", "huggingface_hub"} & set(
        output.splitlines()[-1].split()
    )


@pytest.mark.hub
def test_a_hub_id_at_a_revision(command):
    assert json.loads(command("inspect", SMOL, "--revision", "main", "--json")[1])["kv_bytes_per_token"] == 23040


def test_it_says_when_a_rope_shortens_a_native_models_context(command, tiny):
    said = " ".join(command("inspect", tiny("phi3-longrope").folder)[1].split())
    assert re.search(r"natively, as the family phi3\. Its rope type shortens the context to 1,024 tokens, unless", said)
