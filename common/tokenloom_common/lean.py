"""transformers without torch."""

import os
import sys
from typing import Any


def import_transformers(hide_torch: bool = True) -> Any:
    """It starts three times as fast, in a third of the memory, when it cannot see torch."""
    if hide_torch:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    import transformers

    return transformers
