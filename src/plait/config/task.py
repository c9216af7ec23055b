"""What a model is for, and what it takes beside text."""

import re
from dataclasses import dataclass
from typing import Literal

from plait.config.fields import Fields
from plait.config.rope import rope_settings

Task = Literal["generate", "embed", "classify"]

_CLASSIFIES = re.compile(r"ForSequenceClassification|ForTokenClassification|RewardModel")


@dataclass(frozen=True)
class Media:
    images: bool
    audio: bool
    image_token: int | None
    position_axes: int  # they are equal for text


def read_task(architecture: str, top: Fields, text: Fields, embeds: bool) -> Task:
    """`embeds` if the user, the family or a pooling module says so."""
    if _CLASSIFIES.search(architecture):
        return "classify"
    generates = architecture.endswith(("LMHeadModel", "ChatModel", "DraftModel"))
    bare = architecture.endswith("Model") and not (generates or top.section("auto_map").has("AutoModelForCausalLM"))
    return "embed" if embeds or bare or _looks_ahead(text) is True else "generate"


def is_causal(architecture: str, text: Fields) -> bool:
    """Token types mark an encoder, unless the name says otherwise."""
    usual = architecture.endswith(("ForCausalLM", "LMHeadModel")) or not text.has("type_vocab_size")
    decoder = text.flag("is_causal", default=usual) or text.flag("is_decoder")
    return decoder and _looks_ahead(text) in (False, "vision")


def _looks_ahead(text: Fields) -> bool | str:
    value: bool | str = text.read(bool | str, "use_bidirectional_attention", default=False)
    return {"true": True, "false": False}.get(str(value).lower(), value)


def allowed_dimensions(text: Fields) -> tuple[int, ...] | bool:
    """To which an embedding may be cut: those listed, or else any or none."""
    listed: tuple[int, ...] = text.read(tuple[int, ...], "matryoshka_dimensions", default=())
    return listed or text.flag("is_matryoshka")


def read_media(top: Fields, text: Fields, text_only: bool) -> Media:
    places = (top, top.section("thinker_config"), text)
    takes_media = not (text_only or any(fields.flag("language_model_only") for fields in places))
    tokens = (fields.read(int, "image_token_id", "image_token_index", default=None) for fields in places)
    return Media(
        images=takes_media and any(fields.has("vision_config") for fields in places),
        audio=takes_media and any(fields.key("audio_config", "sound_config") for fields in places),
        image_token=next((token for token in tokens if token is not None), None),
        position_axes=3 if rope_settings(text).get("mrope_section") else 1,
    )
