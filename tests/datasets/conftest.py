import pickle

import pytest

from stoker.datasets import Dataset
from tests.support.datasets import everything, write_files


@pytest.fixture(params=["bucket", "folder"])
def read(request, local, tmp_path):
    """Adds objects under d/, in a bucket or in a plain folder, and gives all the samples that are there."""
    bucket = local.create_bucket("data")

    def read(objects, url="d", **options):
        if request.param == "bucket":
            bucket.put_many({f"d/{name}": content for name, content in objects.items()})
        else:
            write_files(tmp_path / "d", objects)
        root = "stoker://data" if request.param == "bucket" else tmp_path
        read.samples = pickle.loads(pickle.dumps(Dataset(f"{root}/{url}", **options)))
        return everything(read.samples)

    return read
