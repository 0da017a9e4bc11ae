"""The keeper's repair and scrub as clients. The keeper runs them in turn, and a benchmark wants both at once."""

import itertools
import os

import stoker
from benchmarks.clients import Work
from stoker.keeper.repair import Repairer
from stoker.keeper.scrub import scrub
from stoker.keeper.site import Site
from stoker.keeper.throttle import Throttle

_NICENESS, _SCRUB_BLOCKS = 5, 16  # as the keeper has them


def _site(location: str, bytes_a_second: float) -> Site:
    os.nice(_NICENESS)
    return Site(stoker.connect(location), Throttle(bytes_a_second))


def repairing(location: str, bytes_a_second: float) -> Work:
    """A step is the whole repair."""
    site = _site(location, bytes_a_second)
    repairer = Repairer(site)

    def mend() -> int:
        repairer.mend(lambda: site.in_state("gone"))
        return repairer.done.bytes

    return Work(mend, lambda: {"bytes": repairer.done.bytes})


def scrubbing(location: str, bytes_a_second: float) -> Work:
    site = _site(location, bytes_a_second)
    blocks = itertools.cycle([state.layout.block for page in site.pages() for state in page])

    def check() -> int:
        scrub(site, [state for block in itertools.islice(blocks, _SCRUB_BLOCKS) if (state := site.state_of(block))])
        return 0

    return Work(check, lambda: {"bytes": site.store.stats()["bytes_from_nodes"]})
