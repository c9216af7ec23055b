"""C kernels, compiled on first use. No op reads a tensor's values in Python, so a tape can replay any of them.

What only encoders, penalties, log-probabilities and trees' keys need is left to the reference.
"""

import logging
from dataclasses import replace
from functools import cache, partial

from plait.ops.cpu import attention, batch, experts, linear, packing, recurrent, rowwise, sampling, tape
from plait.ops.cpu.build import BuildError
from plait.ops.cpu.kernels import Kernels
from plait.ops.interface import Ops
from plait.ops.reference import REFERENCE


@cache
def cpu_ops(*choices: str) -> Ops:
    """With the first kind of tiles that can be built, or else the reference."""
    failures = []
    for tiles in choices:
        try:
            return _ops_of(Kernels(tiles))
        except BuildError as error:
            failures.append(error)
    if failures:
        message = "Running on PyTorch's ops, which are several times slower than plait's own CPU kernels: %s."
        logging.getLogger(__name__).warning(message, failures[0])
    return REFERENCE


def _ops_of(kernels: Kernels) -> Ops:
    return replace(
        REFERENCE,
        name="cpu",
        pause=tape.pause,
        situate=partial(tape.pause, REFERENCE.situate),
        layer_norm=partial(tape.pause, REFERENCE.layer_norm),
        attend_within=partial(tape.pause, REFERENCE.attend_within),
        prepare=partial(batch.prepare, kernels),
        catch_up=partial(batch.catch_up, kernels),
        gather=partial(rowwise.gather, kernels),
        ngrams=partial(rowwise.ngrams, kernels),
        norm=partial(rowwise.rms_norm, kernels),
        activate=partial(rowwise.activate, kernels),
        cap=partial(rowwise.cap, kernels),
        quantize=partial(packing.quantize, kernels),
        pack=partial(packing.pack, kernels),
        linear=partial(linear.linear, kernels),
        clustered=partial(linear.clustered, kernels),
        experts=partial(experts.experts, kernels),
        attention=partial(attention.attention, kernels),
        latent=partial(attention.latent, kernels),
        convolve=partial(recurrent.convolve, kernels),
        delta=partial(recurrent.delta, kernels),
        mask=partial(sampling.mask, kernels),
        cutoff=partial(sampling.cutoff, kernels),
        sample=partial(sampling.sample, kernels),
        perturb=partial(sampling.perturb, kernels),
        commit=partial(batch.commit, kernels),
        look_up=partial(batch.look_up, kernels),
        accept=partial(batch.accept, kernels),
        fold=partial(recurrent.fold, kernels),
    )
