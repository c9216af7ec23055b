"""Plain PyTorch that runs anywhere: the oracle for tuned ops, and the CPU's back end."""

from plait.ops.interface import Ops
from plait.ops.reference import attention, batch, linear, sampling

REFERENCE = Ops(
    name="reference",
    prepare=batch.prepare,
    gather=linear.gather,
    norm=linear.rms_norm,
    pack=linear.pack,
    linear=linear.linear,
    attention=attention.attention,
    penalize=sampling.penalize,
    bias=sampling.bias,
    mask=sampling.mask,
    cutoff=sampling.cutoff,
    sample=sampling.sample,
    commit=batch.commit,
    logprobs=sampling.logprobs,
)
