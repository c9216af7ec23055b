"""For text, the unified Gemma 4 differs only in its config's defaults."""

from plait.models import gemma4

build = gemma4.build
