"""Triton kernels, and cuBLAS for products of many rows. No op reads a device value on the host."""

from dataclasses import replace

from plait.ops.cuda import (
    attention,
    batch,
    clusters,
    convolve,
    cutoff,
    delta,
    delta_drafts,
    drafts,
    experts,
    latent,
    linear,
    ngrams,
    packing,
    rowwise,
    sampling,
    within,
)
from plait.ops.reference import REFERENCE

CUDA = replace(
    REFERENCE,
    name="cuda",
    prepare=batch.prepare,
    gather=packing.gather,
    ngrams=ngrams.ngrams,
    norm=rowwise.rms_norm,
    activate=rowwise.activate,
    cap=rowwise.cap,
    pack=packing.pack,
    linear=linear.linear,
    clustered=clusters.clustered,
    experts=experts.experts,
    attention=attention.attention,
    latent=latent.latent,
    attend_within=within.attend_within,
    convolve=convolve.convolve,
    delta=delta.delta,
    mask=sampling.mask,
    cutoff=cutoff.cutoff,
    sample=sampling.sample,
    perturb=sampling.perturb,
    commit=batch.commit,
    look_up=drafts.look_up,
    accept=drafts.accept,
    move=drafts.move,
    fold=delta_drafts.fold,
)
