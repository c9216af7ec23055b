"""Pins what users may rely on. After a change that is meant, `NEW_SURFACE=1 pytest tests/manual` writes it anew."""

import inspect
import os
from pathlib import Path

import typer

import plait
import plait.cluster
import plait.cluster.serve
from plait.cli.main import app
from plait.cli.options import SERVE_GROUPS
from plait.config.engine import EngineConfig
from plait.config.flags import TREATMENTS, as_flag
from plait.config.server import ServerConfig
from plait.server.app import create_app

PINNED = Path(__file__).with_name("surface.txt")


def signature(function):
    """Without annotations, whose aliases are private."""
    parameters = [own.replace(annotation=own.empty) for own in inspect.signature(function).parameters.values()]
    return f"{inspect.Signature(parameters)}{' async' * inspect.iscoroutinefunction(function)}"


def exports():
    for module in (plait, plait.cluster, plait.cluster.serve):
        for name in sorted(module.__all__):
            export, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(export):
                yield path + signature(export)
            elif issubclass(export, Exception):
                yield f"{path} < {', '.join(base.__name__ for base in export.__bases__)}"
            else:
                yield from (f"{path}.{own}{signature(getattr(export, own))}" for own in methods(export))


def methods(kind):
    if kind is plait.ModelSpec:  # whose other members are for the engine
        return ["from_pretrained", "to_dict"]
    special = ("__init__", "__call__", "__enter__")
    return sorted(name for name in vars(kind) if name in special or not name.startswith("_"))


def options():
    for config in (EngineConfig, ServerConfig):
        defaults = inspect.signature(config).parameters.values()
        yield from sorted(f"option {own.replace(annotation=own.empty)}" for own in defaults)


def flags():
    served = {*(name for group in SERVE_GROUPS.values() for name in group), *TREATMENTS}
    yield from sorted(f"plait serve {as_flag(name)}" for name in served)
    for name, command in typer.main.get_command(app).commands.items():
        if name != "serve":
            yield from sorted(f"plait {name} {' '.join(own.opts)}" for own in command.params)


def routes(engine):
    served = create_app(engine._frontend, ServerConfig()).routes
    return sorted({f"route {own.path} {method}" for own in served for method in own.methods - {"HEAD"}})


def test_the_public_surface(engine):
    found = "\n".join([*exports(), *options(), *flags(), *routes(engine), ""])
    if os.environ.get("NEW_SURFACE"):
        PINNED.write_text(found)
    assert found.splitlines() == PINNED.read_text().splitlines()


def test_a_models_public_attributes(tiny):
    spec = plait.ModelSpec.from_pretrained(tiny().folder)
    public = """architecture task dtype context_length attention sliding_window kv_bytes_per_token eos_token_ids
        multimodal hidden_size vocab_size"""
    assert [name for name in public.split() if not hasattr(spec, name)] == []
