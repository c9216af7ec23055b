"""For text, the unified Gemma 4 differs only in its config's defaults."""

from plait.models.gemma4 import Gemma4

build = Gemma4
