import datetime

import pyarrow
import pytest

from stoker import InvalidInput
from stoker.datasets import Dataset, Loader
from tests.support.datasets import parquet
from tests.support.stores import KiB, noise

ROWS = [
    {"n": n, "text": f"é{n}" if n % 5 else None, "ids": [n] * (n % 3), "a.b": {"day": datetime.date(2020, 1, n + 1)}}
    for n in range(20)
]


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd", "data_page_version": "2.0"}, {"use_dictionary": False, "version": "1.0"}]
)
def test_rows_as_writers_save_them(read, options):
    turned = [{"__index_level_0__": 7, **dict(reversed(row.items()))} for row in ROWS[13:]]
    files = {"a.parquet": parquet(ROWS[:13], row_group_size=4, **options), "c=1/b.PARQUET": parquet(turned, **options)}
    notes = {
        "_SUCCESS": b"",
        ".a.parquet.crc": b"x",
        "_temporary/0/a.parquet": parquet(ROWS),
        "_metadata": b"",
        "b.parquet": parquet(pyarrow.table({"x": []})),
    }
    assert read(files | notes) == ROWS and read.samples.litter == 4
    assert read({}, columns=["a.b", "n"]) == [{"a.b": row["a.b"], "n": row["n"]} for row in ROWS]
    assert Loader(read.samples, 5, shuffle=False).samples_of(2)[2].endswith("a.parquet#row 12")


def test_nanoseconds_are_integers(read):
    time = pyarrow.timestamp("ns")
    kinds = {"time": time, "list": pyarrow.list_(time), "struct": pyarrow.struct({"took": pyarrow.duration("ns")})}
    rows = [{"time": 1700000000123456789, "list": [1], "struct": {"took": 2}}]
    assert read({"a.parquet": parquet(pyarrow.Table.from_pylist(rows, pyarrow.schema(kinds)))}) == rows


def test_text_that_repeats_is_held_once(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet([{"text": "x" * 10_000}] * 1000))
    dataset = Dataset(tmp_path / "a.parquet")
    assert dataset[999] == {"text": "x" * 10_000} and dataset._samples.format._group(0).rows.nbytes < 20_000


def test_string_views(read):
    table = pyarrow.table({"text": pyarrow.array(["a", "b"], pyarrow.string_view())})
    assert read({"a.parquet": parquet(table)}) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (parquet(ROWS)[:-9], {}, "b.parquet' cannot be read as Parquet"),
        (b"", {}, "b.parquet' cannot be read as Parquet"),
        (parquet([{"n": 1}]), {}, "only one of .* has the column 'a.b'"),
        (parquet([{"n": 1}]), {"columns": "text"}, "b.parquet' has no columns named 'text'"),
        (parquet(pyarrow.table([[1], [2]], ["n", "n"])), {"columns": ["n"]}, "has 2 columns named 'n'"),
        (b"PAR1" + bytes(30) + parquet(ROWS)[34:], {}, "row group 0 of .*b.parquet' cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(read, content, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read({"a.parquet": parquet(ROWS), "b.parquet": content}, **options)


def test_a_shuffled_epoch_reads_each_row_group_once_and_only_its_columns(local, monkeypatch):
    monkeypatch.setattr("stoker.datasets.formats.parquet._WINDOW_GROUPS", (2, 3))
    rows = [{"n": n, "wanted": noise(16 * KiB, n), "other": noise(16 * KiB, -n)} for n in range(640)]
    local.create_bucket("data").put("a.parquet", parquet(rows, row_group_size=64, write_statistics=False))
    loader = Loader(Dataset("stoker://data", columns=["n", "wanted"]), 10)
    before = local.stats()["bytes_from_nodes"]
    order = [n for batch in loader for n in batch["n"].tolist()]
    assert sorted(order) == list(range(640)) and len({n // 64 for n in order[:192]}) == 3 == len(
        {n // 64 for n in order[:30]}
    )
    assert local.stats()["bytes_from_nodes"] - before < 1.2 * 640 * 16 * KiB
