"""The unified models' assistant differs only in its config's defaults."""

from plait.models import gemma4_assistant

build = gemma4_assistant.build
