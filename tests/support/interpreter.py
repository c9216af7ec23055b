"""Takes most of the time out of Triton's interpreter, by leaving out work that changes no result."""

import inspect
from dataclasses import replace
from functools import cache

import numpy as np


def hasten():
    try:
        from triton.language import core
        from triton.runtime import interpreter
    except ImportError:
        return
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # it only feeds assertions that are off
    _patch_the_language_less(core, interpreter)
    _describe_each_type_once(core, interpreter)
    _match_each_pair_of_types_once(core, interpreter)


def _patch_the_language_less(core, interpreter):
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_helper(self, *args, **options):
        """Each call would patch the language again, though the launch has, and Triton's own helpers need it once."""
        if self.fn.__module__.startswith("plait") or self.fn.__module__ in seen:
            return self.rewrite()(*args, **options)
        seen.add(self.fn.__module__)
        return call(self, *args, **options)

    @cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, core.is_builtin)]

    def patch_builtins(owner, *rest):
        """Each launch would search all of the language for them."""
        for name in builtins_of(owner):
            if core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter.InterpretedFunction.__call__, interpreter._patch_builtin = call_helper, patch_builtins


def _describe_each_type_once(core, interpreter):
    """Every operation builds and checks the shapes and types of its operands, which costs more than its arithmetic."""
    make_block, make_tensor, blocks, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    core.block_type.__init__, core.tensor.__init__ = block, tensor
    core.block_type.to_ir = _by_name(core.block_type.to_ir)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)


def _match_each_pair_of_types_once(core, interpreter):
    """Triton checks and broadcasts the first operands of their kinds. Later ones take the shape that it gave those."""
    semantic, known = interpreter.interpreter_semantic, {}
    match = semantic.broadcast_impl_value

    def spread(x, like):
        if like is None:
            return x
        data = np.empty(like.handle.data.shape, like.handle.data.dtype)
        data[...] = x.handle.data
        return core.tensor(interpreter.TensorHandle(data, like.handle.dtype), like.type)

    def broadcast(*pair):
        key = tuple([(x.type.name, x.handle.dtype.name, x.handle.data.dtype) for x in pair])
        if key not in known:
            known[key] = [None if new is old else new for old, new in zip(pair, match(*pair), strict=True)]
        return tuple(map(spread, pair, known[key]))

    semantic.broadcast_impl_value = broadcast
    semantic.computation_type_impl = _by_name(semantic.computation_type_impl)


def _by_name(function):
    """Remembers its results by the names of the types that it is given, since comparing types is slow."""
    known = {}

    def remembered(*arguments):
        key = tuple([getattr(argument, "name", argument) for argument in arguments])
        if key not in known:
            known[key] = function(*arguments)
        return known[key]

    return remembered
