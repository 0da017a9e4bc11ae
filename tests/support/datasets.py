"""Files in the formats that datasets read."""

import io
import struct
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet


def tar(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.LNKTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def llmc(magic, version, tokens):
    return struct.pack("<iii", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def megatron(code, tokens, lengths):
    offsets = np.cumsum([0, *lengths[:-1]], dtype="<i8") * tokens.itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    return {"t.bin": tokens.tobytes(), "t.idx": head + b"".join(map(bytes, (np.int32(lengths), offsets, documents)))}


def parquet(rows, **options):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(content))
    return folder


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))
