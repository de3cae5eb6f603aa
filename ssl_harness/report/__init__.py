"""Results, tables and figures."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("NO_REPRODUCTION", "CHANGED", "Report", "publish", "write_report"):
        return getattr(importlib.import_module(".writer", __name__), name)
    raise AttributeError(name)
