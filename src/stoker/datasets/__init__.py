"""What a dataset's samples are, in which order a run sees them, and how they arrive in time. Free of any framework."""

from stoker.errors import missing_extra

try:
    from stoker.datasets.dataset import Dataset, Mixture
    from stoker.datasets.loader import Loader
except ModuleNotFoundError as error:
    if error.name != "numpy":
        raise
    raise missing_extra(error, "datasets") from error

__all__ = ["Dataset", "Loader", "Mixture"]
