"""Plain PyTorch that runs anywhere: the oracle for tuned ops, and the CPU's back end."""

from plait.ops.interface import Ops
from plait.ops.reference import attention, batch, drafts, experts, linear, ngrams, recurrent, rowwise, sampling

REFERENCE = Ops(
    name="reference",
    prepare=batch.prepare,
    catch_up=batch.catch_up,
    gather=rowwise.gather,
    ngrams=ngrams.ngrams,
    norm=rowwise.rms_norm,
    activate=rowwise.activate,
    cap=rowwise.cap,
    pack=linear.pack,
    linear=linear.linear,
    clustered=linear.clustered,
    experts=experts.experts,
    attention=attention.attention,
    latent=attention.latent,
    convolve=recurrent.convolve,
    delta=recurrent.delta,
    penalize=sampling.penalize,
    bias=sampling.bias,
    mask=sampling.mask,
    cutoff=sampling.cutoff,
    sample=sampling.sample,
    perturb=sampling.perturb,
    commit=batch.commit,
    logprobs=sampling.logprobs,
    look_up=drafts.look_up,
    accept=drafts.accept,
    move=drafts.move,
    fold=recurrent.fold,
)
