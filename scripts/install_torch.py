"""Installs the build of torch that suits this machine into the Python that it is given.

On Linux a plain `pip install torch` brings several GB of CUDA libraries, which a machine without a GPU cannot use.
The CPU build is not on PyPI. pip finds it if it is set up to, or if TORCH_CPU_INDEX names an index that has it;
otherwise uv fetches it from PyTorch's own.
"""

import os
import shutil
import subprocess
import sys

TORCH = "torch==2.13.0"


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and succeeds("nvidia-smi", "-L")


def main(python: str) -> None:
    pip = (python, "-m", "pip", "install", "--quiet")
    uv = (python, "-m", "uv", "pip", "install", "--python", python)
    if sys.platform == "linux" and not has_gpu():
        index = os.environ.get("TORCH_CPU_INDEX")
        if succeeds(*pip, f"{TORCH}+cpu", *(("--extra-index-url", index) if index else ())):
            return
        if succeeds(*pip, "uv") and succeeds(*uv, "--torch-backend", "cpu", TORCH):
            return
        print("torch's CPU build cannot be reached (see TORCH_CPU_INDEX); installing the much larger default build.")
    subprocess.run([*pip, TORCH], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
