"""Finds the rule in a series of numbers, be they numbers in names or places in a listing."""

from collections.abc import Callable, Hashable, Iterator

from stoker.client.learning.streams import Stream

# A step; and, if the steps come in runs, how many make a run and the jump between runs. Runs are what one of a
# DataLoader's workers sees: a batch, and then a jump over the batches of the others.
Rule = tuple[int, int, int]

_FIRM_STEPS = 6  # after which a rule replaces another even though that one's guesses include the reads
_LEAST_RUN = 3


class Stride:
    __slots__ = ("_break", "_in_runs", "_last", "_rule", "_step", "_steps", "stream")

    def __init__(self, first: int) -> None:
        self.stream: Stream | None = None
        self._last = first
        self._step = self._steps = 0
        self._break: Rule | None = None
        self._in_runs = False
        self._rule: Rule | None = None

    def follow(self, number: int, name: Hashable, start: Callable[[Iterator[int]], Stream]) -> Stream | None:
        """Take the next number, and return the stream if it guessed `name`. `start` makes a stream of numbers."""
        stream = self.stream
        right = stream is not None and stream.confirm(name)
        rule = self._add(number)
        if rule and (not right or (rule != self._rule and (rule[1] or self._steps >= _FIRM_STEPS))):
            if stream:
                stream.end()
            self._rule, self.stream = rule, start(_numbers(number, rule, self._steps))
            return None
        return stream if right else None

    def _add(self, number: int) -> Rule | None:
        step, self._last = number - self._last, number
        if step == self._step:
            self._steps += 1
            if self._in_runs and self._break and self._steps > self._break[1]:
                self._in_runs = False
        elif self._steps >= _LEAST_RUN:
            found = self._step, self._steps, step
            # A shorter jump is more likely a thread that has fallen behind.
            self._in_runs = found == self._break and abs(step) > self._steps * abs(self._step)
            self._break, self._steps = found, 0
        else:
            self._step, self._steps, self._in_runs = step, 1, False
        if self._in_runs:
            return self._break
        return (step, 0, 0) if step and self._steps >= 2 else None


def _numbers(number: int, rule: Rule, steps: int) -> Iterator[int]:
    step, run, jump = rule
    while True:
        number, steps = (number + jump, 0) if run and steps >= run else (number + step, steps + 1)
        if number < 0:
            return
        yield number
