from dataclasses import replace

from plait.config.families import gemma4_assistant, gemma4_unified

FAMILY = replace(
    gemma4_assistant.FAMILY,
    architectures=("Gemma4UnifiedAssistantForCausalLM",),
    defaults=gemma4_unified.FAMILY.defaults,
)
