"""Only the config of Qwen3.5 with experts differs."""

from plait.models import qwen3_5

build = qwen3_5.build
