"""Compiles the grammar on standard input, and prints what is wrong with it: `python trial.py SECONDS`.

llguidance can overflow its stack or run for minutes on a schema of a few hundred kilobytes. A thread survives neither,
so each new grammar is first tried in a process of its own.
"""

import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

# An object with a few thousand optional properties needs this many items. A verbose error quotes the text so far.
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
_STACK_BYTES = 1 << 20  # Less than any of the router's threads has.
_MEMORY_BYTES = 1 << 30

if __name__ == "__main__":
    signal.alarm(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()

    def report() -> None:
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
        sys.stdout.buffer.write(messages[0].encode() if failed else b"")

    threading.Thread(target=report).start()
