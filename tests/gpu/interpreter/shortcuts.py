"""Makes Triton's interpreter quick enough for the tests."""

import threading
from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def install():
    # The interpreter patches triton.language while it runs, and a stopped server's thread may still be in a step.
    lock, patched, run, call = threading.Lock(), set(), InterpretedFunction.run, InterpretedFunction.__call__

    def run_alone(*arguments, **options):
        with lock:
            patched.clear()
            return run(*arguments, **options)

    def call_helper(self, *arguments, **keywords):
        if self.fn.__module__.startswith("tokenloom") or self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **keywords)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    # Two things would take most of the interpreter's time. It patches the language again at each call of a helper, and
    # it computes integers a second time in 64 bits, for assertions that are off.
    InterpretedFunction.run, InterpretedFunction.__call__ = run_alone, call_helper
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def skip_checks():
    """A start's checks would take the interpreter longer than most tests do. test_checks.py runs them."""
    from tokenloom_server.backends.triton import checks

    checks.check_kernels = checks.check_graphs = checks.check_sampler = lambda *_: 0
