"""Triton kernels, and cuBLAS for products of many rows. No op reads a device value on the host."""

from dataclasses import replace

from plait.ops.cuda import attention, batch, convolve, delta, linear, rowwise, sampling
from plait.ops.reference import REFERENCE

CUDA = replace(
    REFERENCE,
    name="cuda",
    prepare=batch.prepare,
    norm=rowwise.rms_norm,
    activate=rowwise.activate,
    cap=rowwise.cap,
    linear=linear.linear,
    attention=attention.attention,
    convolve=convolve.convolve,
    delta=delta.delta,
    cutoff=sampling.cutoff,
    sample=sampling.sample,
    commit=batch.commit,
)
