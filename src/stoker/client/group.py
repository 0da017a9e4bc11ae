"""Group commit: small writes that arrive while one is on its way share the next pack and the next call."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from stoker.catalog.messages import Receipt
from stoker.client.commit import check_receipt
from stoker.client.draft import Draft, commit_drafts
from stoker.client.lease import Leases
from stoker.client.packer import Packer
from stoker.errors import Failure, OutcomeUnknown, StokerError

_INTERRUPTED = OutcomeUnknown("the thread that was committing this write was interrupted; read the key to find out")


@dataclass(eq=False)
class _Write:
    fill: Callable[[Draft], None]
    outcome: tuple[Draft, Receipt] | Failure | None = None


class GroupCommitter:
    """No thread of its own, and no delay: whoever finds nobody leading takes along all who are waiting."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._changed = threading.Condition()
        self._waiting: list[_Write] = []
        self._leader: int | None = None

    def commit(self, fill: Callable[[Draft], None]) -> tuple[Draft, Receipt]:
        """Commit what `fill` puts in a draft. It may run in another thread, so it must have checked its input."""
        write = _Write(fill)
        if self._leader == threading.get_ident():  # a signal handler has interrupted the leader
            self._send([write])
        else:
            self._take_turn(write)
        assert write.outcome
        if isinstance(write.outcome, Failure):
            raise write.outcome.error()
        check_receipt(write.outcome[1])
        return write.outcome

    def _take_turn(self, write: _Write) -> None:
        group: list[_Write] = []
        try:
            with self._changed:
                self._waiting.append(write)
                self._changed.wait_for(lambda: write.outcome or self._leader is None)
                if write.outcome:
                    return
                group, self._waiting, self._leader = self._waiting, [], threading.get_ident()
            self._send(group)
        finally:
            with self._changed:
                if write in self._waiting:  # interrupted before anyone took it along, so it must not commit
                    self._waiting.remove(write)
                if group:
                    for member in group:
                        member.outcome = member.outcome or Failure.of(_INTERRUPTED)
                    self._leader = None
                    self._changed.notify_all()

    def _send(self, group: list[_Write]) -> None:
        packer = Packer(self._leases)
        drafts = [Draft(packer) for _ in group]
        try:
            for write, draft in zip(group, drafts, strict=True):
                write.fill(draft)
            for write, draft, receipt in zip(group, drafts, commit_drafts(packer, drafts), strict=True):
                write.outcome = draft, receipt
        except StokerError as error:
            for write in group:
                write.outcome = Failure.of(error)
