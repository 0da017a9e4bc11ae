"""Stoker beside its peers. Run them with scripts/bench; docs/performance.md gives the method and the figures."""
