"""Simulates a slow disk. With this folder on PYTHONPATH, node 0 sleeps before each request while a file exists."""

import os
import sys
import time
from typing import Any

if sys.orig_argv[-3:] == ["stoker.deploy.roles", "node", "0"]:
    from stoker.node.service import Node

    _handle, _flag, _seconds = Node.handle, os.environ["SLOW_NODE_FLAG"], float(os.environ["SLOW_NODE_SECONDS"])

    def _slowly(*arguments: Any, **options: Any) -> Any:
        if os.access(_flag, os.F_OK):
            time.sleep(_seconds)
        return _handle(*arguments, **options)

    Node.handle = _slowly  # type: ignore[method-assign]
