"""Qwen3-Next: Qwen3.5 with experts, whose recurrent layers' projections are stored in another order."""

from functools import partial

from plait.models import qwen3_5

build = partial(qwen3_5.build, by_head=True)
