"""Finds a good choice of settings by changing one at a time, for as long as that helps.

It counts epochs and never seconds, so the same input and seed give the same choice.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from boxps.trainer._loop.epochs import is_better
from boxps.trainer._tune.space import Choice, Setting

# Trains a new model, and yields its merit after each epoch for as long as it is asked to.
Train = Callable[[Choice], Generator[float, None, None]]

_SHORT_EPOCHS = 2
_PATIENCE = 2
# A candidate is dropped if this many more epochs at its present pace would not make it the best.
_LOOK_AHEAD = 5
# What a change must gain. A wider vector costs memory for good, so it must gain more.
_WORTHWHILE = 1e-4
_WORTH_WIDENING = 3e-4


@dataclass
class Trial:
    choice: Choice
    merits: list[float] = field(default_factory=list)
    # The epoch that early stopping would keep, from 1.
    best_epoch: int = 0
    is_dropped: bool = False

    @property
    def merit(self) -> float:
        return self.merits[self.best_epoch - 1] if self.merits else -float("inf")

    def add(self, merit: float) -> None:
        if is_better(merit, self.merit):
            self.best_epoch = len(self.merits) + 1
        self.merits.append(merit)

    def cannot_reach(self, merit: float) -> bool:
        recent = self.merits[-3:]
        if len(recent) < 2:
            return False
        pace = max(recent[-1] - recent[0], 0) / (len(recent) - 1)
        return self.merit + _LOOK_AHEAD * pace < merit


@dataclass
class Search:
    """
    Attributes:
        budget: No trial begins once this many epochs have been trained in all.
        on_trial: Called with each trial that has ended, and whether it is now the best.
    """

    settings: Sequence[Setting]
    train: Train
    max_epochs: int
    budget: int
    on_trial: Callable[[Trial, bool], None]
    _spent: int = 0

    def run(self) -> Trial:
        """Short trials find the neighbourhood cheaply, and full ones then decide."""
        early = [setting for setting in self.settings if setting.shows_early]
        choice: Choice = {}
        if self.max_epochs > _SHORT_EPOCHS:
            choice = self._climb(choice, early, _SHORT_EPOCHS, self.budget // 2, rounds=1).choice
        late_first = sorted(self.settings, key=lambda setting: setting.shows_early)
        return self._climb(choice, late_first, self.max_epochs, self.budget, rounds=3)

    def _climb(
        self, start: Choice, settings: Sequence[Setting], epochs: int, budget: int, rounds: int
    ) -> Trial:
        best = self._try(start, epochs, None)
        self.on_trial(best, True)
        tried = [start]
        for setting in list(settings) * rounds:
            for direction in (1, -1):
                while self._spent < budget:
                    choice = _next_choice(best.choice, setting, direction)
                    if choice is None or choice in tried:
                        break
                    tried.append(choice)
                    is_wider = setting.name == "dim" and direction > 0
                    goal = best.merit + (_WORTH_WIDENING if is_wider else _WORTHWHILE)
                    trial = self._try(choice, epochs, goal)
                    self.on_trial(trial, trial.merit > goal)
                    if trial.merit <= goal:
                        break
                    best = trial
        return best

    def _try(self, choice: Choice, epochs: int, goal: float | None) -> Trial:
        trial = Trial(choice)
        with closing(self.train(choice)) as merits:
            for epoch, merit in enumerate(merits, 1):
                self._spent += 1
                trial.add(merit)
                if epoch >= min(epochs, trial.best_epoch + _PATIENCE):
                    break
                if goal is not None and trial.cannot_reach(goal):
                    trial.is_dropped = True
                    break
        return trial


def _next_choice(choice: Choice, setting: Setting, direction: int) -> Choice | None:
    """A value that is the default is left out, so that equal choices compare as equal."""
    at = setting.values.index(choice.get(setting.name, setting.default)) + direction
    if not 0 <= at < len(setting.values):
        return None
    changed = {**choice, setting.name: setting.values[at]}
    if setting.values[at] == setting.default:
        del changed[setting.name]
    return changed
