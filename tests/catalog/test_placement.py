import random
from collections import Counter

from stoker.catalog.messages import NodeInfo
from stoker.catalog.placement import count_domains, place
from stoker.format.layout import Code


def node(number, host="one", state="up"):
    return NodeInfo(f"{number:032x}", state, "", 0, host, "", 0, 0, 0)


def numbers(nodes, code):
    return [[int.from_bytes(id) for id in row] for row in place(nodes, code, random.Random(0))]


def test_every_node_takes_every_position():
    rows = numbers([node(n) for n in range(6)], Code(4, 2))
    assert all(Counter(column) == Counter(range(6)) for column in zip(*rows, strict=True))


def test_with_several_hosts_no_two_chunks_share_one():
    nodes = [node(n, host=str(n % 3)) for n in range(12)]
    assert count_domains(nodes) == 3
    assert all(sorted(n % 3 for n in row) == [0, 1, 2] for row in numbers(nodes, Code(2, 1)))


def test_a_node_that_is_down_counts_as_a_domain_but_gets_no_chunk():
    nodes = [*map(node, range(5)), node(5, state="down"), node(6, state="gone")]
    assert count_domains(nodes) == 6
    assert all(sorted(row) == [0, 1, 2, 3, 4] for row in numbers(nodes, Code(4, 2)))
