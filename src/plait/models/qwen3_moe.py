"""Only the config of Qwen3 with experts differs."""

from plait.models import qwen3

build = qwen3.build
