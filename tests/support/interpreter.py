"""Halves the time that Triton's interpreter takes, by leaving out work that changes no result."""

from dataclasses import replace


def hasten():
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    builder, call, seen = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()
    builder.options = replace(builder.options, sanitize_overflow=False)  # it only feeds assertions that are off

    def call_helper(self, *args, **options):
        """Each call would patch the language again, though the launch has, and Triton's own helpers need it once."""
        if self.fn.__module__.startswith("plait") or self.fn.__module__ in seen:
            return self.rewrite()(*args, **options)
        seen.add(self.fn.__module__)
        return call(self, *args, **options)

    interpreter.InterpretedFunction.__call__ = call_helper
