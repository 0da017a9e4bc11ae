"""A checkpoint on its way to the store. Its failure is always heard: at the next call, or else at exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from stoker.errors import StokerError

_unheard: set["Save"] = set()  # this process's saves that are running, or have failed with nobody told
os.register_at_fork(after_in_child=_unheard.clear)


class Save:
    def __init__(self, step: int, size: int, stall_seconds: float, upload: Callable[[], None]) -> None:
        self.step = step
        self.bytes = size
        self.stall_seconds = stall_seconds  # how long `save` kept the caller
        self._error: BaseException | None = None
        # Not Thread.join: once Ctrl-C has interrupted that, the thread passes for finished while it still runs.
        self._done = threading.Event()
        _unheard.add(self)
        try:
            threading.Thread(target=self._run, args=(upload,), name=f"stoker-save-{step}", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting
            self._run(upload)

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise why it is not."""
        self._done.wait()
        _unheard.discard(self)
        if self._error:
            raise self._error

    def settle(self, *, block: bool = True) -> None:
        """Raise a failure, unless that has been done already."""
        if self in _unheard and (block or self._error):
            self.wait()

    def _run(self, upload: Callable[[], None]) -> None:
        try:
            upload()
            _unheard.discard(self)
        except BaseException as error:
            if isinstance(error, StokerError):
                error.args = (f"saving step {self.step} failed: {error}",)
            self._error = error
        finally:
            self._done.set()


@atexit.register
def _fail_if_unheard() -> None:
    for save in list(_unheard):
        try:
            save.wait()
        except Exception as error:
            print(f"stoker: step {save.step} was not saved: {error!r}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exit handler has no other way to keep a scheduler from seeing success
