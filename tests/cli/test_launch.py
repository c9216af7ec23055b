"""Launch lines and files as people write them, up to the configs that the server is started with."""

import logging
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest

from plait.cli.main import run
from plait.cli.options import SERVE_GROUPS
from plait.config.engine import EngineConfig
from plait.config.flags import TREATMENTS, as_flag
from plait.config.server import ServerConfig

SECRET = "hunter2"
YAML = """# Qwen, for the café
model: Qwen/Qwen3-8B
port: 8000

served-model-name: [qwen, default]
max_model_len: 32K
gpu-memory-utilization: "0.9"
trust-remote-code: true
enable-prefix-caching: false
enable-lora: false
revision:
speculative-config:
  method: ngram
"""


@pytest.fixture
def launch(monkeypatch, capsys, tmp_path):
    """Gives the options that differ from their defaults; or if it is refused, the exit status and the message."""
    started = []
    monkeypatch.setattr("plait.server.lifecycle.serve", lambda config, settings, _: started.append((config, settings)))
    monkeypatch.chdir(tmp_path)
    for variable in ("PLAIT_API_KEY", "VLLM_API_KEY", "PLAIT_ADMIN_API_KEY"):
        monkeypatch.delenv(variable, raising=False)

    def call(line, file=None):
        if file is not None:
            Path("launch.yaml").write_bytes(file.encode() if isinstance(file, str) else file)
            line += " --config launch.yaml"
        if status := run(["serve", *shlex.split(line)]):
            error = capsys.readouterr().err
            assert re.fullmatch(r"error: [^\n]+\n", error) and SECRET not in error
            return status, error
        return {
            field.name: getattr(config, field.name)
            for config in started.pop()
            for field in msgspec.structs.fields(config)
            if getattr(config, field.name) != field.default
        }

    return call


def test_an_sglang_line(launch, caplog):
    line = """--model-path google/gemma-4-E4B-it --host 0.0.0.0 --port=31000 --tp 1 --dp 1 --ep 1 --trust-remote
        --mem-fraction .85 --context-length 65536 --chunked-prefill-size -1 --max_running_requests 32 --base-gpu-id 2
        --speculative-algo NEXTN --speculative-draft-model a/b --speculative-num-steps 5 --speculative-eagle-topk 1
        --speculative-num-draft-tokens 6 --attention-backend triton --cuda-graph-bs 1 2 4 --enable-metrics
        --mamba-ssm-dtype float32 --enable-torch-compile --kv-cache-dtype auto --disaggregation-mode null --nnodes 1
        --tool-call-parser gemma4 --reasoning-parser gemma4 --enable-priority-scheduling --disable-cuda-graph
        --served-model-name gemma --api-key k --admin-api-key a --log-level WARNING --watchdog-timeout 600
        --random-seed -5 --stream-interval 4 --max-queued-requests 9 --allow-auto-truncate --log-requests"""
    assert launch(line) == {
        "model_path": "google/gemma-4-E4B-it",
        "host": "0.0.0.0",
        "port": 31000,
        "trust_remote_code": True,
        "mem_fraction_static": 0.85,
        "context_length": 65536,
        "chunked_prefill_size": -1,
        "max_running_requests": 32,
        "base_gpu_id": 2,
        "device": "cuda:2",
        "speculative_algorithm": "NEXTN",
        "speculative_draft_model_path": "a/b",
        "speculative_num_steps": 5,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 6,
        "tool_call_parser": "gemma4",
        "reasoning_parser": "gemma4",
        "disable_cuda_graph": True,
        "served_model_names": ("gemma",),
        "api_keys": ("k",),
        "admin_api_key": "a",
        "log_level": "warning",
        "watchdog_timeout": 600,
        "random_seed": -5,
        "stream_interval": 4,
        "max_queued_requests": 9,
        "allow_auto_truncate": True,
        "log_requests": True,
    }
    [notice] = caplog.messages
    ignored = ["--ep-size", "--attention-backend", "--cuda-graph-bs", "--mamba-ssm-dtype", "--enable-torch-compile"]
    assert re.findall(r"--[\w-]+", notice) == ignored
    assert logging.getLogger("plait").level == logging.WARNING


def test_a_vllm_line(launch, caplog):
    line = """Qwen/Qwen3-8B -tp 1 -dp=1 -pp 1 --max-model-len 32k --max-num-batched-tokens 8K --max-num-seqs 16
        --gpu_memory_utilization 0.9 --served-model-name qwen default --api-key one two --enforce-eager --seed 0
        --no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes --tokenizer a/tokenizer
        --hf-overrides '{"rope_theta": 1.5}' --override-generation-config='{"top_k": 5}' --generation-config vllm
        --scheduling-policy priority --runner pooling --allowed-origins '["https://a.example", "https://b.example"]'
        --speculative-config.method ngram -sc.num_speculative_tokens=3 --cpu-offload-gb 0 --dtype half -q fp8 -O3
        --limit-mm-per-prompt.image 0 --no-enable-chunked-prefill --disable-log-requests --metrics-names vllm
        --default-chat-template-kwargs.a.b false --default-chat-template-kwargs.a.c x --drain-timeout 0"""
    assert launch(line) == {
        "model_path": "Qwen/Qwen3-8B",
        "context_length": 32000,
        "chunked_prefill_size": 8192,
        "max_running_requests": 16,
        "gpu_memory_utilization": 0.9,
        "served_model_names": ("qwen", "default"),
        "api_keys": ("one", "two"),
        "disable_cuda_graph": True,
        "random_seed": 0,
        "disable_radix_cache": True,
        "tool_call_parser": "hermes",
        "tokenizer_path": "a/tokenizer",
        "json_model_override_args": '{"rope_theta": 1.5}',
        "preferred_sampling_params": '{"top_k": 5}',
        "generation_config": "vllm",
        "schedule_low_priority_values_first": True,
        "is_embedding": True,
        "allowed_origins": ("https://a.example", "https://b.example"),
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
        "dtype": "half",
        "quantization": "fp8",
        "metrics_names": "vllm",
        "default_chat_template_kwargs": {"a": {"b": False, "c": "x"}},
        "drain_timeout": 0,
    }
    [notice] = caplog.messages
    assert notice.endswith(": --optimization-level, --limit-mm-per-prompt, --enable-chunked-prefill=False.")


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("--model m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("m --max-model-len 25.6k", {"context_length": 25600}),
        ("--enable-torch-compile --attention-backend fa3 m", {}),
        ("m --model-path m", {}),
        ("m --port 1 --max-model-len 5 --context-length 6 --port 2", {"port": 2, "context_length": 6}),
        ("m --enforce-eager --no-enforce-eager --enable-prefix-caching --no-enable-lora", {}),
        ("m --enable-log-requests --allowed-origins a b", {"log_requests": True, "allowed_origins": ("a", "b")}),
        ("m --mm-encoder-tp-mode data --no-enable-flashinfer-autotune --attention_config.use_trtllm_attention=0", {}),
        ("m --expert-parallel-size 1 --enable-dp-attention --chat-template-content-format string", {}),
        ("m --api-key=-k=1", {"api_keys": ("-k=1",)}),
    ],
)
def test_spellings(launch, line, changed):
    assert launch(line) == {"model_path": "m", **changed}


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--max-modle-len 5", 2, "Unknown flag --max-modle-len (did you mean --max-model-len?)"),
        ("--max-num 5", 2, "could be --max-num-batched-tokens, --max-num-seqs"),
        ("--trust-remote-code True", 2, "Word 3"),
        ("--tp 0", 1, "--tp-size cannot be 0"),
        ("-dp 0", 1, "--dp-size cannot be 0"),
        ("--data-parallel-size two", 1, "--data-parallel-size cannot be 'two'"),
        ("--pipeline-parallel-size 2", 1, "'2' is not supported: an engine runs on one machine"),
        ("--nnodes 2", 1, "one machine"),
        ("--enable-lora", 1, "no adapters"),
        ("--lora-paths a=b c=d", 1, "no adapters"),
        ("--kv-cache-dtype fp8_e5m2", 1, "Unknown kv_cache_dtype 'fp8_e5m2'"),
        ("--disaggregation-mode prefill", 1, "both prefill and decode"),
        ("--cpu-offload-gb 10", 1, "stay on the device"),
        ("--enable-deterministic-inference", 1, "rounding depends on the batch"),
        ("--config_format mistral", 1, "config.json; give auto"),
        ("--reasoning-parser-plugin a.py", 1, "no plugins"),
        ("--runner draft", 1, "Unknown --runner 'draft'"),
        ("--max-model-len 32q", 1, "--max-model-len cannot be '32q'"),
        ("--base-gpu-id 1 --device cpu", 1, "disagree"),
        ("--log-level loud", 1, "Unknown log level"),
        ("--metrics-names tgi", 1, "--metrics-names"),
        ("--drain-timeout -1", 1, "--drain-timeout"),
        ("--served-model-name ''", 1, "--served-model-name"),
        ("--allowed-origins [a]", 1, "not valid JSON"),
        pytest.param("--allowed-origins " + "[" * 5000, 1, "not valid JSON", id="nested"),
        pytest.param("--hf-overrides" + ".a" * 5000 + " 1", 1, "over 64 dots", id="dotted"),
        ("--config.a 1", 1, "Unknown option 'config'"),
        ("--ssl-keyfile key.pem", 1, "give --ssl-certfile too"),
        ("--ssl-certfile absent.pem", 1, "not a file"),
        ("--config absent.yaml", 1, "Cannot read absent.yaml (No such file"),
        ("--api-key ''", 1, "--api-key is empty"),
        (f"--api-key {SECRET} ''", 1, "--api-key is empty"),
        ("--admin-api-key=", 1, "--admin-api-key is empty"),
        (f"--api-key '{SECRET} '", 1, "HTTP header"),
        (f"--api-key --{SECRET}", 2, "join them with ="),
        (f"--api-key -{SECRET}", 2, "--api-key"),
        (f"--admin-api-key a {SECRET}", 2, "Word 4"),
        (f"--api-kye={SECRET}", 2, "did you mean --api-key"),
        (f"--a={SECRET}", 2, "ambiguous"),
    ],
)
def test_refusals(launch, line, status, words):
    outcome = launch(f"m {line}")
    assert outcome[0] == status and words in outcome[1]


def test_keys_from_the_environment(launch, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert launch("m")["api_keys"] == ("theirs",)
    monkeypatch.setenv("PLAIT_API_KEY", "ours")
    assert launch("m")["api_keys"] == ("ours",)
    monkeypatch.setenv("PLAIT_API_KEY", "")
    assert "PLAIT_API_KEY is empty" in launch("m")[1]
    assert launch("m --api-key flag")["api_keys"] == ("flag",)
    monkeypatch.setenv("PLAIT_ADMIN_API_KEY", "boss")
    assert launch("m --api-key flag")["admin_api_key"] == "boss"


@pytest.mark.parametrize("flag", ["--tp-size", "--tensor-parallel-size", "--tp", "-tp"])
def test_ranks(launch, flag):
    assert launch(f"m {flag} 2") == {"model_path": "m", "tp_size": 2}


@pytest.mark.parametrize("flag", ["--dp-size", "--data-parallel-size", "--dp", "-dp"])
def test_only_several_replicas_need_ray(launch, monkeypatch, flag):
    monkeypatch.setattr("plait.cluster.connect.version", lambda _: version("no-such-package"))
    assert launch(f"m {flag} 1") == {"model_path": "m"}
    status, error = launch(f"m {flag} 2")
    assert status == 1 and "plait[ray]" in error


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file(launch, encoding, newline):
    assert launch("", YAML.replace("\n", newline).encode(encoding)) == {
        "model_path": "Qwen/Qwen3-8B",
        "port": 8000,
        "served_model_names": ("qwen", "default"),
        "context_length": 32768,
        "gpu_memory_utilization": 0.9,
        "trust_remote_code": True,
        "disable_radix_cache": True,
        "speculative_config": {"method": "ngram"},
    }


def test_a_files_values_mean_what_they_would_on_the_line(launch):
    file = "port: 010\nmodel: &name 0123\ntokenizer: *name\nrevision: 2024-05-01\nhf-overrides: {a: -1_000, b: 1:30.5}"
    expected = {"port": 10, "model_path": "0123", "tokenizer_path": "0123", "revision": "2024-05-01"}
    assert launch("", file) == {**expected, "json_model_override_args": {"a": -1000, "b": "1:30.5"}}


def test_the_command_line_wins_under_any_spelling(launch):
    line = """m --context-length 5 --no-trust-remote-code --enable-prefix-caching --tp 1 --served-model-name n
        --speculative-config.prompt_lookup_max 4"""
    assert launch(line, YAML + "tensor-parallel-size: 8\n") == {
        **launch("", YAML.replace("trust-remote-code: true", "").replace("enable-prefix-caching: false", "")),
        "model_path": "m",
        "context_length": 5,
        "served_model_names": ("n",),
        "speculative_config": {"method": "ngram", "prompt_lookup_max": 4},
    }


@pytest.mark.parametrize("file", ["", "\ufeff", "\r\n\r\n", "# nothing yet\n", "---\n"])
def test_an_empty_file(launch, file):
    assert launch("m", file) == {"model_path": "m"}


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("prot: 1", "did you mean --port"),
        ("port: eighty", "--port cannot be 'eighty'"),
        ("pp: 2", "one machine"),
        ("dtype: int3", "Unknown dtype"),
        ("config: other.yaml", "command line alone"),
        ("- port\n- 1", "does not map flags to values"),
        ("port: 1\n\thost: a", "not valid YAML at line 2"),
        ("port: 1\n---\nport: 2", "not valid YAML at line 2"),
        ("port: !!float x", "take out its tag"),
        ("port: &a [*a]", "an alias may repeat only one value"),
        pytest.param("#" * 300_000, "over the limit of 256 KiB", id="long"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        (b"# caf\xe9\nport: 1", "save it as UTF-8"),
        ("api-key:", "--api-key is empty"),
        ("api-key: 123", "put it in quotes"),
        (f"api-key: *{SECRET}", "undefined alias"),
        (f"api-key: '{SECRET}", "not valid YAML"),
        (f"api-key:{SECRET}", "does not map"),
        (f"admin-api-key: [{SECRET}]", "not text"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(launch, file, words):
    status, error = launch("m", file)
    assert status == 1 and "launch.yaml" in error and words in error


def test_every_option_has_a_flag_in_the_help_and_the_manual(capsys):
    flags = {name for group in SERVE_GROUPS.values() for name in group}
    fields = {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__}
    assert flags ^ fields == {"config", "api_key", "api_keys", "served_model_name", "served_model_names"}
    assert run(["serve", "--help"]) == 0
    assert set(map(as_flag, flags)) <= set(capsys.readouterr().out.split())
    manual = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert {as_flag(name) for name in (*flags, *TREATMENTS)} <= set(re.findall(r"`(--[\w*-]+)", manual))
