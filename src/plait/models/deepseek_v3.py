"""DeepSeek-V3 and Kimi-K2: DeepSeek-V2, with prediction layers that are numbered on from the model's own."""

from plait.config.prediction import declared_layers
from plait.layers.decoder import UNUSED, Decoder, Stack
from plait.layers.kit import Kit, Norms
from plait.layers.latent import LatentAttention
from plait.layers.prediction import PredictionNames, Predictor


def build(kit: Kit) -> Decoder | Predictor:
    return from_stack(Stack(Norms.of(kit), LatentAttention))


def from_stack(stack: Stack) -> Decoder | Predictor:
    spec = stack.norms.kit.spec
    if spec.follows:
        name = f"model.layers.{spec.follows}"
        names = PredictionNames(f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", name, f"{name}.shared_head.norm")
        return Predictor(stack, names)
    further = "|".join(str(len(spec.layers) + index) for index in range(declared_layers(spec) or 1))
    return stack.decoder(rf"{UNUSED}|model\.layers\.({further})\..*")
