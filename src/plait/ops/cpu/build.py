"""Compiles the C kernels for this CPU's instructions, once for each user and version."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import CDLL
from logging import getLogger
from pathlib import Path
from tempfile import TemporaryDirectory

from plait.protocol.errors import ConfigError, unknown_name

VARIABLE, NO_KERNELS = "PLAIT_CPU_KERNELS", "reference"
SOURCES = Path(__file__).with_name("c")

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
_TILES = {  # the best first: what the CPU must have, as Linux names it; the header; the lanes
    "avx512_bf16": ((*_AVX512, "avx512_bf16"), "avx512.h", 16),
    "avx512": (_AVX512, "avx512.h", 16),
    "avx2": (_AVX2, "avx2.h", 8),
    "portable": ((), "portable.h", 4),
}
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-pthread")
# These follow the user's flags, since the kernels rely on IEEE rounding and on NaN.
_NEEDED_FLAGS = ("-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing")
_COMPILER_SECONDS = 300


class BuildError(Exception):
    """The kernels cannot be had, but the reference ops still can."""


def runnable_tiles() -> list[str]:
    present: set[str] = set()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        present = set(next((line for line in lines if line.startswith("flags")), "").split())
    return [name for name, (needed, *_) in _TILES.items() if present.issuperset(needed)]


def chosen_tiles() -> tuple[str, ...]:
    """To try in turn, since an old compiler may lack the newest instructions."""
    runnable = runnable_tiles()
    if not (wanted := os.environ.get(VARIABLE, "").strip().lower()):
        return tuple(runnable)
    if wanted not in (*_TILES, NO_KERNELS):
        raise ConfigError(unknown_name(f"value of {VARIABLE}", wanted, (*_TILES, NO_KERNELS)))
    if wanted in _TILES and wanted not in runnable:
        raise ConfigError(f"{VARIABLE} is {wanted}, which this CPU cannot run; use {' or '.join(runnable)}.")
    return () if wanted == NO_KERNELS else (wanted,)


def load_library(tiles: str) -> CDLL:
    """Processes that start at once take turns, so one compiles and the others find its result."""
    command = _command(tiles)
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"{tiles}-{digest.hexdigest()[:20]}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "plait"
    if _is_whole(cache / name):
        return _load(cache / name)
    with _locked(cache) as folder:
        if not _is_whole(folder / name):
            _compile(command, folder / name)
        return _load(folder / name)


def _load(path: Path) -> CDLL:
    try:
        return CDLL(str(path))
    except OSError as error:
        raise BuildError(f"they could not be loaded ({error})") from None


def _command(tiles: str) -> list[str]:
    needed, header, lanes = _TILES[tiles]
    try:
        compiler, extra = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
    except ValueError as error:
        raise BuildError(f"CC or CFLAGS cannot be read ({error})") from None
    own = [f"-DLANES={lanes}", f'-DINSTRUCTIONS="{header}"', f"-DDOT_BF16={int('avx512_bf16' in needed)}"]
    return [
        *(compiler or ["cc"]),
        *_FLAGS,
        *own,
        *(f"-m{name.replace('_', '')}" for name in needed),
        *extra,
        *_NEEDED_FLAGS,
    ]


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """Without a cache that can be written, a folder that lasts until the library is loaded."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError:
        with TemporaryDirectory(prefix="plait-") as temporary:
            yield Path(temporary)
        return
    with lock:
        with suppress(OSError):  # without locks each process compiles, and one whole file replaces another
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _is_whole(path: Path) -> bool:
    """A library ends with the hash of the rest, since loading a truncated one would kill the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _compile(command: list[str], target: Path) -> None:
    if not shutil.which(command[0]):
        raise BuildError(f"there is no C compiler named {command[0]!r}; install gcc or clang, or set CC")
    getLogger(__name__).info("Compiling the CPU's kernels, which is done once")
    sources = sorted(SOURCES.glob("*.c"), key=lambda source: source.name != "linear.c")  # which takes longest
    try:
        with TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(lambda source: _call([*command, "-c", str(source)], folder), sources))
            _call([*command, "-shared", *(f"{source.stem}.o" for source in sources), "-lm", "-o", target.name], folder)
            built = Path(folder, target.name)
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())
            built.replace(target)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"compiling them failed ({error})") from None


def _call(command: list[str], folder: str) -> None:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_COMPILER_SECONDS
    )
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        raise BuildError(f"{command[0]} failed ({next((line for line in lines if 'error' in line), lines[-1])[:300]})")
