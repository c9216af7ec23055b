"""A preset in several formats, one after the other on the same device, with random weights and through `Engine`.

python benchmarks/quantized.py llama-3.1-8b bf16 fp8 awq fp8+cache --workloads decode offline
"""

import argparse
from typing import Any

from plait.bench.run import Report, preset_folder, run_benchmark


def as_stored(method: str, **settings: Any) -> dict[str, Any]:
    """Random weights take the format that the config names."""
    return {"json_model_override_args": {"quantization_config": {"quant_method": method, **settings}}}


FORMATS = {
    "bf16": {},
    **{method: {"quantization": method} for method in ("fp8", "int8", "int4")},
    "fp8-blocks": as_stored("fp8", weight_block_size=[128, 128]),
    "awq": as_stored("awq", bits=4, group_size=128),
    "nvfp4": as_stored("modelopt", quant_algo="NVFP4", group_size=16),
    "mxfp4": as_stored("mxfp4", modules_to_not_convert=["self_attn"]),  # as gpt-oss is published
}


def print_rates(report: Report) -> None:
    for own in report.measurements:
        rate, limit = own.tokens_per_second, own.limit
        print(f"  {own.workload}: {rate:,.0f} tokens/s, {rate / limit:.0%} of {limit:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("formats", nargs="+", help=f"{', '.join(FORMATS)}; each may end in +cache for an FP8 cache")
    parser.add_argument("--workloads", nargs="+", default=["decode"])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with preset_folder(given.preset) as folder:
        for name in given.formats:
            weights, _, cache = name.partition("+")
            options = {"model_path": folder, "load_format": "dummy", "kv_cache_dtype": "fp8" if cache else "auto"}
            report = run_benchmark(options | FORMATS[weights], given.workloads, given.repeats, None)
            hardware = report.hardware
            rates = f"{hardware.bytes_per_second / 1e9:,.0f} GB/s, {hardware.flops_per_second / 1e12:,.0f} TFLOP/s"
            print(f"{given.preset} in {name} on {hardware.name} ({rates})")
            print_rates(report)


if __name__ == "__main__":
    main()
