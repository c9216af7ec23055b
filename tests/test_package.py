"""What is exported, what is imported, and what is shipped."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import plait

ROOT = Path(__file__).parents[1]
HTTP_STACK = {"starlette", "uvicorn"}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_exported_names():
    assert "Engine" in dir(plait)  # for completion in a shell
    assert [getattr(plait, name).__name__ for name in plait.__all__] == plait.__all__
    with pytest.raises(AttributeError, match="LLM"):
        plait.LLM  # noqa: B018


def test_the_package_and_its_command_load_without_torch():
    loaded = set(python("-c", "import sys, plait, plait.cli.main; print(*sys.modules)").split())
    assert "plait.cli.serve" in loaded and not loaded & {"torch", "transformers", *HTTP_STACK}


def test_a_wheel_holds_every_file_and_generates_from_any_folder_without_the_http_stack(tiny, tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if "__pycache__" not in path.parts}

    assert files(site / "plait") == files(ROOT / "src" / "plait")
    assert "plait = plait.cli.main:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    script = f"""
import sys, plait, plait.bench.run
with plait.Engine({str(tiny().folder)!r}, dtype="float32", max_total_tokens=64, skip_tokenizer_init=True) as engine:
    [token] = engine.generate(input_ids=[1, 2], sampling_params=dict(temperature=0, max_tokens=1))["output_ids"]
print(plait.__file__, token, *sys.modules, sep="\\n")
"""
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}
    origin, token, *loaded = python("-c", script, **elsewhere).splitlines()
    assert Path(origin).is_relative_to(site) and int(token) == tiny().logprobs([1, 2])[-1].argmax()
    assert not HTTP_STACK & set(loaded)
    assert python("-m", "plait", "--version", **elsewhere) == f"plait {plait.__version__}\n"


def test_every_import_is_a_dependency_and_every_dependency_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras}
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    modules = set(re.findall(r"^ *(?:import|from(?= [\w.]+ import )) (\w+)", source, re.MULTILINE))
    names = {"yaml": "pyyaml", "zmq": "pyzmq", "triton": "torch"}
    imported = {canonicalize_name(names.get(name, name)) for name in modules - sys.stdlib_module_names - {"plait"}}
    assert imported | {"httptools"} == declared  # which uvicorn imports
