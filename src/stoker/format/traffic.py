"""What nodes go by when they share themselves out."""

from typing import Literal

from msgspec import Struct

TrafficClass = Literal["training", "checkpoint", "background"]

WEIGHTS: dict[TrafficClass, float] = {"training": 16, "checkpoint": 2, "background": 1}


class Rule(Struct, frozen=True):
    """For an access key or a bucket. Rates are in bytes a second, and 0 is none.

    With no class, reads are "training", writes "checkpoint" and the keeper's work "background".
    """

    traffic_class: TrafficClass | None = None
    guaranteed: float = 0.0
    maximum: float = 0.0
