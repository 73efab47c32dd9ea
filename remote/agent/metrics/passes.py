"""Give each value its series, and each pass over evaluation data one value. No I/O.

A batch's value says little, and so does a running mean until its pass is over.
"""

from __future__ import annotations

import functools
from typing import Iterable

from .labels import BEST, EVALUATION, PLAIN, SETTINGS, Label, split_named_in
from .lines import COUNTERS
from .parser import Redrawn, Row
from .progress_bars import PassProgress

MAX_WORDS = 10  # that tell one name's series apart; a table of classes has more
SHORTER = 0.9  # a training pass may itself vary a little in length
_ALWAYS_KEPT = (
    "",
    "batches",
    "means",
    "second",
    "ema",
    "brackets",
    "partial",
    "wandb",
    BEST,
    SETTINGS,
)


class _Pass:
    def __init__(self, label: Label, progress: PassProgress, epoch: float | None) -> None:
        self.said = self.label = label  # what its lines say, and what it is taken for
        self.progress, self.epoch = progress, epoch
        self.held = Row()
        self.is_drawn = self.has_means = False

    @property
    def is_partial(self) -> bool:
        """Its last running mean is of less than half of the evaluation data."""
        done, total = self.progress.done, self.progress.total
        is_evaluation = self.label.split in EVALUATION and not self.progress.counts_steps
        return is_evaluation and self.has_means and 2 * (done + 1) < total

    def goes_on(self, label: Label, progress: PassProgress, epoch: float | None) -> bool:
        is_alike = (label, progress.total, epoch) == (self.said, self.progress.total, self.epoch)
        # Several processes, or a bar and a line, do not count quite in step.
        return is_alike and progress.done >= self.progress.done - progress.total // 10


class Passes:
    def __init__(self) -> None:
        self._epoch: float | None = None
        self._pass: _Pass | None = None
        self._longest = 0  # the length of the training pass
        self._since_training = 0  # unlabelled passes
        self._has_trained = self._is_amid_meters = False
        self._has_keras_ended = False
        self._trained: dict[str, float] = {}  # the latest values that were not of evaluation
        self._words: dict[str, set[str]] = {}

    def take(self, row: Row) -> list[Row]:
        """Rows whose names are those of series."""
        if row.source:
            return [self._named(row, row.labels)]
        if row.get("epoch", self._epoch) == self._epoch:
            return self._take(row)
        self._epoch, self._has_keras_ended = row["epoch"], False
        rows = self._take(row)  # first, for it may be the summary of the pass before it
        is_over = self._pass and self._pass.epoch != self._epoch
        return self._release() + rows if is_over else rows

    def _take(self, row: Row) -> list[Row]:
        if isinstance(row, Redrawn) and row.is_keras:
            label = Label("eval" if self._has_keras_ended else "")  # with no `Epoch` before it
            self._has_keras_ended |= row.is_final
            return [self._named(row, dict.fromkeys(row, label))]
        names = [name for name in row if name not in COUNTERS]
        was_amid, self._is_amid_meters = self._is_amid_meters, self._is_amid_meters and not names
        if (
            was_amid
            and self._pass
            and row.brackets
            and not (row.progress or row.labels)
            and len(names) == len(row)
        ):
            # A batch that takes several lines.
            row.progress = self._pass.progress._replace(is_timed=True)
            row.labels = dict.fromkeys(names, self._pass.said)
        if row.progress and names:
            return self._take_batch(row, row.progress, names)
        if self._pass and self._pass.held and names:
            return self._take_summary(row, self._pass, names)
        return [self._named(row, row.labels)]

    def finish(self) -> list[Row]:
        return self._release()

    def _take_batch(self, row: Row, progress: PassProgress, names: list[str]) -> list[Row]:
        said = row.labels.get(names[-1] if not row.brackets else next(iter(row.brackets)), PLAIN)
        said = said if said.word == "ema" else Label(said.split)
        is_mixed = any(row.labels.get(name, PLAIN).split not in ("", said.split) for name in names)
        has_means = bool(row.brackets) and _has_means(progress, said, "epoch" in row, self._epoch)
        has_means = has_means and all(
            _may_be_mean(row[name], mean, progress) for name, mean in row.brackets.items()
        )
        is_unclear = _may_be_whole(row, progress)
        has_means = has_means and not is_unclear
        if is_mixed or row.is_repeat:
            return [self._named(row, row.labels)]
        ready: list[Row] = []
        if self._pass and progress.is_bar and not progress.done:
            # Lightning resets its bar before it renames it, so this may not be a pass of its own.
            unreset = progress._replace(done=self._pass.progress.done)
            progress = unreset if self._pass.goes_on(said, unreset, self._epoch) else progress
        if not (self._pass and self._pass.goes_on(said, progress, self._epoch)):
            ready = self._release()
            self._pass = self._begin(said, progress, has_means, "epoch" in row)
        current = self._pass
        current.progress = progress
        if has_means:
            self._is_amid_meters = current.has_means = True
            row.update(row.brackets)
        elif is_unclear or (row.brackets and progress.total):  # a mean, a deviation or the best
            second = Row()
            second.update(row.brackets)
            labels = {n: row.labels.get(n, PLAIN)._replace(word="brackets") for n in second}
            return [*ready, self._named(row, row.labels), self._named(second, labels)]
        labels = {name: _within(row.labels.get(name, PLAIN), current.label) for name in names}
        if current.label.split in EVALUATION and (has_means or self._has_trained):
            self._hold(row, names, labels)
            counters = _part(row, row.keys() & COUNTERS)
            return [*ready, counters] if counters and not current.is_drawn else ready
        self._has_trained |= current.label.split not in EVALUATION
        self._trained.update(row)
        if current.label.split in EVALUATION or progress.is_bar or self._epoch is None:
            return [*ready, self._named(row, labels)]
        if has_means:
            self._hold(row, row.brackets, {n: _as(labels[n], "means") for n in row.brackets})
        for name in names:
            if split_named_in(name) not in EVALUATION:
                labels[name] = _as(labels[name], "batches")
        return [*ready, self._named(row, labels)]

    def _begin(
        self, said: Label, progress: PassProgress, has_means: bool, names_epoch: bool
    ) -> _Pass:
        """Of two passes that no word tells apart, the later and shorter is evaluation."""
        earlier, new = self._pass, _Pass(said, progress, self._epoch)
        if said.split in EVALUATION or not (progress.is_bar or has_means) or not progress.total:
            return new
        is_same_epoch = bool(earlier and earlier.epoch == self._epoch and self._epoch is not None)
        has_ended = bool(earlier and earlier.progress.done == earlier.progress.total)
        starts_epoch = names_epoch and not is_same_epoch
        shorter = self._longest * (1 if is_same_epoch and has_ended else SHORTER)
        if not (said.split or starts_epoch) and progress.total < shorter:
            self._since_training += 1
            is_third = self._since_training > 1 and earlier and earlier.epoch == self._epoch
            new.label = Label("eval", "second" if is_third else said.word)
        elif not said.split and is_same_epoch and has_ended and not self._since_training:
            self._since_training += 1
            new.label = Label("", "second")
        else:
            self._longest, self._since_training = progress.total, 0
        return new

    def _take_summary(self, row: Row, current: _Pass, names: list[str]) -> list[Row]:
        """A line with the names of the batches before it has their final values."""
        held, labels = current.held, dict(row.labels)
        shared = [name for name in names if name in held]
        if not shared:
            return [self._named(row, labels)]
        # Unlabelled bars may show single batches, so being a little nearer to one says nothing.
        margin = 2 if current.is_drawn and not current.said.split else 1
        for name in shared if current.label.split in EVALUATION else ():
            label, own = labels.get(name, PLAIN), held.labels.get(name, PLAIN)
            trained = self._trained.get(name)
            is_training = (
                trained is not None
                and bool(row.keys() & COUNTERS)
                and margin * abs(row[name] - trained) < abs(row[name] - held[name])
            )
            is_its_own = label.split == own.split or not (label.split or is_training)
            if is_its_own and label.word in ("", own.word):
                labels[name] = own
                del held[name]
        return [*self._release(shared), self._named(row, labels)]

    def _hold(self, row: Row, names: Iterable[str], labels: dict[str, Label]) -> None:
        assert self._pass
        self._pass.held.update({name: row[name] for name in (*names, *row.keys() & COUNTERS)})
        self._pass.held.labels.update(labels)
        self._pass.is_drawn = isinstance(row, Redrawn)

    def _release(self, names: list[str] | None = None) -> list[Row]:
        if not self._pass:
            return []
        held, row = self._pass.held, Row()
        chosen = [name for name in held if name not in COUNTERS and (not names or name in names)]
        if not chosen:
            return []
        row.update({name: held[name] for name in held.keys() & COUNTERS})
        row.update({name: held.pop(name) for name in chosen})
        if self._pass.epoch is not None:
            row.setdefault("epoch", self._pass.epoch)
        row.is_late, row.source = True, "bar" if self._pass.is_drawn else ""
        labels = held.labels
        if self._pass.is_partial:
            labels = {name: _as(label, "partial") for name, label in labels.items()}
        return [self._named(row, labels)]

    def _named(self, row: Row, labels: dict[str, Label]) -> Row:
        if not labels:
            return row
        values = [(name, value, labels.get(name)) for name, value in row.items()]
        row.clear()
        for name, value, label in values:
            if not label or name in COUNTERS:
                row[name] = value
            elif label.word in _ALWAYS_KEPT or self._has_room(name, label.word):
                row[_series(name, label)] = value
                row.kind = label.split or row.kind
        return row

    def _has_room(self, name: str, word: str) -> bool:
        words = self._words.setdefault(name, set())
        if len(words) < MAX_WORDS * (2 if word.endswith("avg") else 1):
            words.add(word)
        return word in words


def _has_means(progress: PassProgress, said: Label, names_epoch: bool, epoch: float | None) -> bool:
    """Whether `80.2 (66.9)` is a batch's value and the running mean."""
    if progress.is_timed or progress.is_bar or names_epoch:
        return True
    return not progress.counts_steps and (bool(said.split) or epoch is not None)


def _may_be_whole(row: Row, progress: PassProgress) -> bool:
    """`step 100 test acc 71.5 (1.5)` may well be all of an evaluation, and its deviation."""
    if progress.total or len(row.brackets) != 1:
        return False
    (name,) = row.brackets
    split = split_named_in(name) or row.labels.get(name, PLAIN).split
    return split in EVALUATION and bool(row.keys() & COUNTERS - {"epoch"})


def _may_be_mean(value: float, mean: float, progress: PassProgress) -> bool:
    """No mean of a few batches is far below one of them, as in `Test [2/9] 71.5 (1.5)`."""
    return progress.is_timed or not 0 < 2 * mean * (progress.done + 1) < value


def _within(label: Label, whole: Label) -> Label:
    return Label(label.split or whole.split, label.word or whole.word)


def _as(label: Label, form: str) -> Label:
    return label._replace(word=form if label.word in ("", form) else f"{label.word}/{form}")


def _part(row: Row, names: Iterable[str]) -> Row:
    part = Row()
    part.update({name: row[name] for name in names})
    return part


@functools.lru_cache(maxsize=1024)
def _series(name: str, label: Label) -> str:
    return label.series(name)
