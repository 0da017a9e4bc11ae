"""What one listing of a run says: its checkpoints, its attempts, and what lies about.

attempts/G, attempts/G.fence       an attempt has opened, and has begun to save
step-N/G-S-TOKEN/                  a save: its parts, `manifest` and `record`; `pinned`, and `reader-*`
saving/                            messages between ranks
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stoker.checkpoints.manifest import Record
from stoker.checkpoints.places.base import Entry
from stoker.errors import Corrupt, InvalidInput

_SAVE = re.compile(r"(step-\d{9,}/(\d+)-(\d+)-[0-9a-f]+/)((?:record|manifest|pinned|(?:part|reused|reader)-\w+).*)")
_ATTEMPT = re.compile(r"attempts/(\d+)(\.fence)?")

_FOREIGN = [  # none of which must pass for an empty run
    (r"step-\d{9,}/record", "has checkpoint format 1, which is not supported; start another run"),
    (r"(\d+-\d+-[0-9a-f]+/)?record", "is one step's folder; give the run, with that folder in it under its own name"),
    (r"\.metadata", "is a checkpoint in DCP's own format; make a run of it with `stoker checkpoint import`"),
]


class Saved(NamedTuple):
    folder: str
    record: Record
    objects: Mapping[str, Entry]  # by name
    damage: Corrupt | None = None  # of its record, for which the folder's name then stands in

    @property
    def pinned(self) -> bool:
        return "pinned" in self.objects

    @property
    def rolled_back(self) -> bool:
        """Whether it has its place in the order from a rollback, and not from its save."""
        return f"/{self.record.generation}-{self.record.serial}-" not in self.folder

    @property
    def order(self) -> tuple[int, int, float]:
        return self.record.generation, self.record.serial, self.record.time


def step_folder(step: int) -> str:
    return f"step-{step:09d}/"


def attempt_key(generation: int, *, fence: bool = False) -> str:
    return f"attempts/{generation:09d}{'.fence' * fence}"


class Survey:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.folders: dict[str, dict[str, Entry]] = defaultdict(dict)
        self.begun: dict[str, tuple[int, int]] = {}  # the generation and serial that each folder was made under
        self.attempts: dict[Entry, int] = {}
        self.fences: dict[int, Entry] = {}
        self.foreign = ""  # what it is instead, if it holds a checkpoint in another way
        self.messages: list[Entry] = []
        self.now = 0.0  # by the place's clock, as near as its newest object tells
        self.saves: list[Saved] = []  # in the order of their commits
        for entry in entries:
            if match := _SAVE.fullmatch(entry.key):
                self.folders[match[1]][match[4]] = entry
                self.begun[match[1]] = int(match[2]), int(match[3])
            elif match := _ATTEMPT.fullmatch(entry.key):
                self.attempts[entry] = int(match[1])
                if match[2]:
                    self.fences[int(match[1])] = entry
            elif entry.key.startswith("saving/"):
                self.messages.append(entry)
            else:
                self.foreign = self.foreign or next((w for key, w in _FOREIGN if re.fullmatch(key, entry.key)), "")
                continue
            self.now = max(self.now, entry.modified)

    def records(self) -> list[Entry]:
        return [objects["record"] for objects in self.folders.values() if "record" in objects]

    def take(self, records: Mapping[Entry, Record | Corrupt], url: str) -> None:
        newest = max((record.generation for record in records.values() if isinstance(record, Record)), default=0)
        fence = max(self.fences, default=0)
        for entry, record in records.items():
            folder = entry.key.removesuffix("record")
            step, damage = int(folder.removeprefix("step-").partition("/")[0]), None
            if isinstance(record, Corrupt):
                # If the last attempt to fence has no record, this may be one that a rollback made the latest.
                damage, (generation, serial) = record, max(self.begun[folder], (fence if fence > newest else 0, 0))
                record = Record(step=step, generation=generation, serial=serial, time=entry.modified)
            elif record.step != step:
                raise InvalidInput(
                    f"{folder} in {url} is a checkpoint of step {record.step}; move it back to that step"
                )
            self.saves.append(Saved(folder, record, self.folders[folder], damage))
        self.saves.sort(key=lambda saved: saved.order)

    @property
    def checkpoints(self) -> list[Saved]:
        """In the order of their commits. Of two saves of one step, only the later counts."""
        last = {saved.record.step: saved for saved in self.saves}
        return [saved for saved in self.saves if last[saved.record.step] is saved]

    @property
    def fenced_by(self) -> int:
        """The newest generation that has begun to save."""
        return max([0, *self.fences, *(saved.record.generation for saved in self.saves)])
