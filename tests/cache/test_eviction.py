"""What a cache keeps, on a simulated clock."""

import random
from collections import Counter

import pytest

from stoker.cache.eviction import Arrival
from stoker.cache.holdings import Holdings, Part
from stoker.cache.peers import Peers, Ring
from stoker.client.cache.messages import FLASH, MEMORY, Keeping, Pace
from stoker.format.checksum import PAGE_BYTES
from stoker.format.ids import new_id

SLOTS = 512
TICK = 0.02


class Host:
    """Pages are numbered across blocks of 16, and a fetch takes no time."""

    def __init__(self, policy="scan-resistant", ttl_seconds=1e6, slots=None):
        self.holdings, self.now = Holdings(slots or {MEMORY: SLOTS}, policy, ttl_seconds), 1e9
        self.fetched = 0

    def part(self, page, length=PAGE_BYTES):
        block = self.holdings.block((b"bucket", (page // 16).to_bytes(16), 16 * PAGE_BYTES, 0))
        return Part(0, block, page % 16 * PAGE_BYTES, length)

    def has(self, page, tier=None):
        self.holdings.find(self.part(page), runs := [], tier)
        return bool(runs)

    def do(self, action, page, *arguments, length=PAGE_BYTES):
        self.now += TICK
        result = action(self.part(page, length), *arguments, self.now, claims := [])
        for claim in claims:
            self.fetched += not claim.is_cached
            for tier in claim.tiers:
                tier.filling.remove(claim.block.slots[tier.number][claim.page])
        return result

    def read(self, pages, length=PAGE_BYTES):
        """Returns the share that were hits."""
        hits = 0
        for page in pages:
            hits += self.has(page)
            self.do(self.holdings.read, page, length=length)
        return hits / len(pages)

    def keep(self, pages, tier=MEMORY, ttl_seconds=3600, pin=False):
        how = Keeping(tier, ttl_seconds, pin, new_id())
        return all(self.do(self.holdings.keep, p, how) for p in pages)

    def train(self, pages, epochs, ahead):
        """Each page is a step. Returns the share of each epoch that did not come from the nodes."""
        order, count, shares = [p for epoch in range(epochs + 1) for p in shuffled(pages, epoch)], len(pages), []
        for epoch in range(epochs):
            missed = -self.fetched
            for step in range(epoch * count, (epoch + 1) * count):
                job = self.holdings.job(
                    b"bucket", Pace(bytes(16), step, 1, epoch * count, (epoch + 1) * count), self.now
                )
                for due in range(step + ahead if step else 0, step + ahead + 1):
                    self.do(self.holdings.announce, order[due], job, due)
                self.read([order[step]])
                missed += not self.has(order[step])
            shares.append(1 - (missed + self.fetched) / count)
        return shares

    def sweep(self):
        for tier in self.holdings.tiers.values():
            list(self.holdings.expire(tier, range(len(tier.owners)), self.now))


def shuffled(pages, seed):
    return random.Random(seed).sample(list(pages), len(pages))


@pytest.mark.parametrize(("policy", "least", "most"), [("scan-resistant", 0.9, 1), ("lru", 0, 0)])
def test_a_scan_of_ten_times_the_cache(policy, least, most):
    host = Host(policy)
    host.read(range(400))
    host.read(range(1000, 1000 + 10 * SLOTS))
    assert least <= sum(map(host.has, range(400))) / 400 <= most
    assert len(host.holdings.tiers[MEMORY]) <= SLOTS


@pytest.mark.parametrize(("policy", "least", "most"), [("scan-resistant", 0.44, 0.5), ("lru", 0.1, 0.2)])
def test_shuffled_epochs_of_twice_the_cache(policy, least, most):
    host = Host(policy)
    shares = [host.read(shuffled(range(2 * SLOTS), epoch)) for epoch in range(5)]
    assert shares[0] == 0 and all(least <= share <= most for share in shares[1:])


@pytest.mark.parametrize("ahead", [16, 300, 2 * SLOTS])
def test_an_announced_order_keeps_all_that_can_be_kept(ahead):
    assert min(Host().train(range(2 * SLOTS), 4, ahead)[1:]) >= 0.48


def test_what_is_needed_latest_goes_first():
    host = Host(slots={MEMORY: 8})
    host.read(range(8))
    job = host.holdings.job(b"bucket", Pace(bytes(16), 0, 1, 0, 100), host.now)
    for page, step in [*zip(range(8), [10, 20, 90, 30, 40, 50, 60, 70], strict=True), (9, 0), (9, 15)]:
        host.do(host.holdings.announce, page, job, step)
    host.now += 1
    host.read([9])
    assert [page for page in range(10) if not host.has(page)] == [2, 8]


def test_a_job_displaces_the_data_of_one_that_has_ended():
    host = Host()
    host.train(range(SLOTS), 1, 16)
    host.now += 60
    assert host.train(range(1024, 1024 + 400), 2, 16)[1] > 0.99


def test_new_data_that_nobody_announces_gets_in_once_it_is_read_again():
    host = Host()
    host.read(range(SLOTS))
    assert [host.read(range(1000, 1400)) for _ in range(4)][-1] > 0.95


def test_many_ranks_share_one_fetch_of_a_checkpoint_in_a_full_cache():
    host = Host()
    host.train(range(SLOTS), 1, 16)
    host.fetched, host.now = 0, host.now + 1
    for first in range(1024, 1024 + 2 * SLOTS, 16):
        for _ in range(16):
            host.read(range(first, first + 16))
    assert host.fetched == 2 * SLOTS and sum(map(host.has, range(SLOTS))) > 0.9 * SLOTS


def test_ranks_that_are_further_apart_than_the_window_fetch_no_more_than_twice():
    host = Host()
    host.read(range(SLOTS))
    host.fetched = 0
    for _ in range(16):
        host.read(range(1000, 1045))
    assert host.fetched <= 2 * 45


def test_a_full_cache_fetches_no_page_for_a_sliver_of_it():
    host = Host()
    host.read(range(SLOTS))
    host.fetched = 0
    host.read(range(1000, 2000), length=4096)
    assert host.fetched == 0


def test_a_page_goes_when_it_has_not_been_read_for_its_time_to_live():
    host = Host(ttl_seconds=100)
    host.read([1, 2])
    host.keep([3], ttl_seconds=10)
    host.keep([4], ttl_seconds=1000)
    host.now += 60
    host.read([2])
    host.now += 60
    host.sweep()
    assert [page for page in range(5) if host.has(page)] == [2, 4]


@pytest.mark.parametrize("policy", ["scan-resistant", "lru"])
def test_pinned_pages_stay_until_their_time_is_up_or_they_are_unpinned(policy):
    host = Host(policy)
    assert host.keep(range(200), ttl_seconds=100, pin=True) and host.keep(range(100))
    assert not host.keep(range(1000, 1000 + SLOTS))
    host.read(range(2000, 4000))
    assert all(map(host.has, range(100, 200))) and sum(map(host.has, range(100))) < 5
    host.now += 100
    assert host.keep(range(1000, 1480)) and sum(map(host.has, range(100, 200))) < 30


def test_a_prefetch_that_does_not_fit_leaves_its_start_in_place():
    host = Host()
    host.read(range(5000, 5000 + SLOTS))
    assert not host.keep(range(2 * SLOTS))
    assert all(map(host.has, range(480)))


def test_what_is_on_flash_comes_into_memory_without_the_nodes():
    host = Host(slots={MEMORY: 64, FLASH: SLOTS})
    host.keep(range(32), FLASH, pin=True)
    assert not host.has(0, MEMORY)
    host.read(range(32))
    assert host.fetched == 32 and host.has(0, MEMORY)
    assert host.keep(range(100, 160)), "a pin on flash holds nothing in memory"


def test_only_a_peers_hot_pages_are_copied_and_they_give_way_to_its_own():
    host = Host()
    for page in range(400):
        host.do(host.holdings.read_copy, page)
    assert not any(map(host.has, range(400)))
    for page in sorted([*range(400)] * 2):
        host.do(host.holdings.read_copy, page)
    assert all(map(host.has, range(400)))
    host.read(range(1000, 1460))
    assert all(map(host.has, range(1000, 1460)))


def test_a_page_that_is_coming_is_not_fetched_again_or_evicted():
    host, claims = Host("lru", slots={MEMORY: 4}), []
    for page in [0, 0, 1, 2, 3, 4]:
        host.holdings.read(host.part(page), host.now, claims)
        host.holdings.expect(host.part(page), Arrival.READ, host.now, claims)
    assert [claim.page for claim in claims] == [0, 1, 2, 3] and host.holdings.find(host.part(0), [])


def test_what_is_known_of_blocks_is_bounded(monkeypatch):
    monkeypatch.setattr("stoker.cache.holdings._LEAST_KNOWN_PAGES", 0)
    host = Host()
    host.keep([0], pin=True)
    for page in range(16, 16_000, 16):
        host.read([page])
        host.holdings.forget_some(host.now)
    assert len(host.holdings._blocks) < 50 and host.has(0) and host.has(page)


def test_caches_agree_on_owners_and_only_a_lost_ones_share_moves():
    addresses = {bytes([number]) * 16: f"host{number}:1" for number in range(4)}
    pieces = [(number.to_bytes(16), piece) for number in range(500) for piece in range(8)]
    rings = {at: Ring(id, {i: a for i, a in addresses.items() if i != id}) for id, at in addresses.items()}
    views = [[ring.owner(*piece) or at for piece in pieces] for at, ring in rings.items()]
    assert all(view == views[0] for view in views) and min(Counter(views[0]).values()) > 0.22 * len(pieces)
    (peers := Peers(bytes(16))).list(addresses)
    peers.shun(frozenset({"host3:1"}))
    after = [peers.ring.owner(*piece) or "host0:1" for piece in pieces]
    assert {old for old, new in zip(views[0], after, strict=True) if old != new} == {"host3:1"}
