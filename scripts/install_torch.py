"""Installs the build of torch that suits this machine into the Python that it is given.

On Linux a plain `pip install torch` brings several GB of CUDA libraries, which a machine without a GPU cannot use.
Set TORCH_CPU_INDEX to PyTorch's index of CPU wheels, unless pip is already set up to find them.
"""

import os
import shutil
import subprocess
import sys

VERSION = "2.13.0"


def has_gpu() -> bool:
    smi = shutil.which("nvidia-smi")
    return smi is not None and subprocess.run([smi, "-L"], capture_output=True).returncode == 0


def main(python: str) -> None:
    install = [python, "-m", "pip", "install", "--quiet"]
    if sys.platform == "linux" and not has_gpu():
        index = os.environ.get("TORCH_CPU_INDEX")
        cpu_build = [*install, f"torch=={VERSION}+cpu", *(["--extra-index-url", index] if index else [])]
        if subprocess.run(cpu_build, capture_output=True).returncode == 0:
            return
    subprocess.run([*install, f"torch=={VERSION}"], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
