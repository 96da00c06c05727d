"""On a server's PYTHONPATH, this gives its shards the shortcuts that the tests' own process has."""

import os
import sys

if "tokenloom_server.main" in sys.orig_argv:
    import shortcuts

    shortcuts.install()
    if "CHECK_AT_START" not in os.environ:
        shortcuts.skip_checks()
