"""Files as people really save them give the same samples as clean ones, and damaged ones are refused by position."""

import gzip
import json
import subprocess
import tarfile
import unicodedata

import numpy as np
import pytest

from stoker import InvalidInput, NotFound
from stoker.datasets.storage.braces import expand
from tests.support.datasets import llmc, megatron, tar

LONG = "d/" + "long é" * 40
MEMBERS = {"a.jpg": b"A" * 700, "a.cls": b"0", f"{LONG}.jpg": b"B", f"{LONG}.seg.png": b"", "z.jpg": b"Z" * 512}
SAMPLES = [
    {"__key__": "a", "jpg": b"A" * 700, "cls": b"0"},
    {"__key__": LONG, "jpg": b"B", "seg.png": b""},
    {"__key__": "z", "jpg": b"Z" * 512},
]
ROWS = [{"text": "café \u2028 \U0001f600", "n": 2**70}, {"text": "two\nlines", "x": float("inf")}, {}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def renamed(change):
    return {change(name): content for name, content in MEMBERS.items()}


TARS = {
    "pax": tar(MEMBERS),
    "gnu": tar(MEMBERS, tarfile.GNU_FORMAT),
    "dot slash": tar(renamed("./{}".format)),
    "upper case": tar(renamed(lambda name: name.replace(".jpg", ".JPG"))),
    "accents apart": tar(renamed(lambda name: unicodedata.normalize("NFD", name))),
    "joined": tar(list(MEMBERS.items())[:2]) + tar({}) + tar(list(MEMBERS.items())[2:]),
}


@pytest.mark.parametrize("kind", TARS)
def test_tars(read, kind):
    assert read({"0.TAR": TARS[kind], "README.md": b"", "0_stats.json": b"{}"}) == SAMPLES


def test_a_tar_from_the_real_program_with_litter(read, tmp_path):
    for name, content in (MEMBERS | {"d/._a.jpg": b"x", "d/.DS_Store": b"x", "LICENSE": b""}).items():
        (file := tmp_path / "in" / name.replace(LONG, LONG[:150])).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    found = read({"0.tar": subprocess.check_output(["tar", "-c", "--sort=name", "-C", tmp_path / "in", "."])})
    assert found == [SAMPLES[0], SAMPLES[1] | {"__key__": LONG[:150]}, SAMPLES[2]] and read.samples.litter == 3


def test_a_tar_cut_anywhere_is_refused(read):
    whole = tar(MEMBERS)
    for length in [*range(0, len(whole.rstrip(b"\0")) + 512, 128), 1, 1537]:
        with pytest.raises(InvalidInput, match=r"d/0.tar' is (cut short|not a whole tar)"):
            read({"0.tar": whole[:length]})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tar({"a.jpg": b"", "b.jpg": b"", "a.cls": b""}), r"'a.cls' is not next to"),
        (tar([("a.jpg", b""), ("a.JPG", b"")]), "a second 'jpg'"),
        (tar({"a.jpg": b"", "b.jpg": "a.jpg"}), "'b.jpg' is a link"),
        (tar({"caf\udce9.jpg": b""}, tarfile.GNU_FORMAT), "not UTF-8"),
        (tar(MEMBERS)[:1600], r"at byte 1,536, after the member 'a.jpg'"),
        (tar(MEMBERS)[:1536] + b"x" + tar(MEMBERS)[1537:], r"damaged header at byte 1,536, after the member 'a.jpg'"),
        (tar(MEMBERS)[:1536] + bytes(512) + tar(MEMBERS)[2048:], "has zeros"),
        (tar(MEMBERS)[:1536] + bytes(1024) + tar(MEMBERS)[2560:], "has zeros"),
        (tar(MEMBERS) + b"junk" * 200, "damaged header at byte 10,240"),
        (gzip.compress(tar(MEMBERS)), "compressed with gzip"),
        (tar({"README": b""}), "has a sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tars(read, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read({"0.tar": content})


def test_braces(read):
    shards = {f"s-{number:02}.tar": tar({f"{number}.x": b""}) for number in range(12)}
    assert [sample["__key__"] for sample in read(shards, "d/s-{08..10}.tar")] == ["8", "9", "10"]
    with pytest.raises(NotFound, match=r"d/s-12\.tar"):
        read({}, "d/s-{10..12}.tar")
    assert len(read({"{1..2}.tar": shards["s-00.tar"]}, "d/{1..2}.tar")) == 1
    assert list(expand("{a,}{9..10}{x}")) == ["a9{x}", "a10{x}", "9{x}", "10{x}"]
    with pytest.raises(InvalidInput, match="limit"):
        expand("{0..99999999999}")


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.rstrip().encode("utf-8-sig"),
        LINES.replace("\n", "\r\n \r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + LINES).encode("utf-16-be"),
        LINES.encode("utf-32"),
        b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    ],
    ids=["clean", "mark", "crlf", "cr", "utf-16", "big-endian", "utf-32", "joined"],
)
def test_json_lines(read, content):
    assert read({"a.JSONL": content, "b.jsonl": b"", "c.ndjson": content}) == ROWS * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{}\n\n{"cut": "he', r"line 3 of '.*d/a.jsonl' is not a JSON object \(Unterminated"),
        (b'{\n  "pretty": 1\n}', "line 1 .* one whole object on each line"),
        (b"{}\n[1]", "line 2 .* another kind"),
        (b"{}{}", "line 1 .* column 3"),
        ('{}\n{"a": "café"}'.encode("cp1252"), "line 2 .* not UTF-8"),
        (b"[" * 100_000, "line 1"),
        (gzip.compress(b"{}"), "compressed"),
        (b"\n", "blank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_lines(read, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read({"a.jsonl": content})


def test_shards_that_are_named_json_are_not_taken_for_notes(read):
    notes = {"info.json": b'{\n"a": 1\n}\n', "stats.json": b'{"a": 1}\n'}
    assert read({"a.jsonl": b"{}", "b.json": LINES.encode()} | notes) == [{}, *ROWS]
    assert read.samples._samples.left_out(5) == list(notes)
    with pytest.raises(InvalidInput, match=r"c4\.json\.gz' is compressed"):
        read({"c4.json.gz": gzip.compress(b"{}")})


def test_braces_name_folders_too(read):
    files = dict.fromkeys(["a/1", "a.x", "a0/2", "b/c/3", "z/4"], b"")
    assert [sample["__key__"] for sample in read(files, "d/{b,a,b/c,a.x}")] == ["a.x", "a/1", "b/c/3"]


def test_a_sample_that_is_cut_between_shards(read):
    with pytest.raises(InvalidInput, match=r"'a.cls' belongs to the shard before"):
        read({"0.tar": tar({"a.jpg": b""}), "1.tar": tar({"a.cls": b""})})


def test_a_compressed_shard_among_others_is_not_skipped(read):
    with pytest.raises(InvalidInput, match=r"b\.jsonl\.gz' is compressed"):
        read({"a.jsonl": b"{}", "b.jsonl.gz": gzip.compress(b"{}")})


@pytest.mark.parametrize(
    "others", [{"a.jpg": b""}, {"a.tar": tar(MEMBERS)}, {f"{number}.json": b"{}" for number in range(9)}]
)
def test_a_mixture_must_name_its_format(read, others):
    with pytest.raises(InvalidInput, match="may hold many samples"):
        read({"metadata.jsonl": b"{}"} | others)
    assert read({}, format="jsonl") == [{}] and read.samples.litter == len(others)
    assert len(read({}, format="files")) == 1 + len(others)


def test_labels(read):
    apart = unicodedata.normalize("NFD", "été")
    found = read({"z/deep/1.jpg": b"", "été/2.jpg": b"", f"{apart}/3.jpg": b"", ".DS_Store": b""}, labels=True)
    litter = [".cache/huggingface/x.lock", "z/Icon\r", "z/1.jpg:Zone.Identifier", "z/.1.jpg.swp", "z/Thumbs.db"]
    assert read(dict.fromkeys(litter, b""), labels=True) == found
    assert read.samples.classes == ["z", "été"] and [sample["label"] for sample in found] == [1, 0, 1]
    with pytest.raises(InvalidInput, match=r"d/loose.jpg' is in no folder"):
        read({"loose.jpg": b""}, labels=True)


SMALL, LARGE = np.arange(7, dtype="<u2"), np.arange(7, dtype="<u4") + 70_000


@pytest.mark.parametrize("url", ["d", "d/t.bin"])
@pytest.mark.parametrize(
    ("objects", "tokens"),
    [
        ({"t.bin": llmc(20240520, 1, SMALL)}, SMALL),
        ({"t.bin": llmc(20240801, 7, LARGE)}, LARGE),
        (megatron(8, SMALL, [2, 5]), SMALL),
        (megatron(4, LARGE, [6, 1]), LARGE),
        (dict(zip(["t.bin", "t.IDX"], megatron(8, SMALL, [7]).values(), strict=True)), SMALL),
    ],
)
def test_token_files_that_say_their_own_type(read, objects, tokens, url):
    assert [sample["tokens"].tolist() for sample in read(objects, url, seq_len=3)] == tokens[:6].reshape(2, 3).tolist()
    assert read.samples.litter == 0


@pytest.mark.parametrize(
    ("objects", "options", "cause"),
    [
        ({"t.bin": llmc(20240801, 7, LARGE)}, {"dtype": "uint16"}, "are uint32, not uint16"),
        (megatron(4, LARGE, [7]), {"dtype": "uint16"}, "are int32, not uint16"),
        ({"t.bin": llmc(20240520, 1, SMALL)[:-2]}, {}, "has 1,036 bytes, but its llm.c header says 1,038"),
        (megatron(8, SMALL, [2, 6]), {}, r"has 14 bytes, but '.*d/t.idx' says 16"),
        ({"t.bin": np.arange(65_500, 70_001, dtype="<u4")}, {"dtype": "uint16"}, "written wider"),
        ({"t.bin": b"version https://git-lfs.github.com/spec/v1"}, {"dtype": "uint16"}, "git lfs pull"),
        (megatron(8, SMALL, [7]) | {"u.idx": b""}, {}, "u.idx' has no .bin"),
        (megatron(7, LARGE, [7]), {}, "integer tokens"),
        ({"t.bin": SMALL, "t.idx": megatron(8, SMALL, [7])["t.idx"][:40]}, {}, "copy it again"),
        ({"a.bin": llmc(20240520, 1, SMALL), "b.bin": llmc(20240801, 7, LARGE)}, {}, "keep them apart"),
    ],
)
def test_bad_token_files(read, objects, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(objects, seq_len=3, **options)
