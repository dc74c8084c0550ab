"""What a wrapper remembers of its input, so that later loads and saved models read it alike."""

from dataclasses import replace
from typing import NamedTuple

from boxps._data.placement import Placement
from boxps._data.recipe import with_recipe
from boxps._data.settings import ReadSettings
from boxps._slot import Slot


class Proposal(NamedTuple):
    """The schema of a load that has not ended yet, and the one that it has replaced."""

    settings: ReadSettings
    previous: ReadSettings | None

    def has_new_slots(self) -> bool:
        return self.previous is None or self.previous.slots != self.settings.slots


class InputSchema:
    def __init__(self) -> None:
        self._current: ReadSettings | None = None
        self._slot_ids: list[int] = []
        self._omitted: list[str] = []
        # The table of each slot that a dataset of this wrapper has declared or read.
        self.slot_tables: dict[str, str] = {}
        # Only a ready-made model's wrapper has one.
        self.placement: Placement | None = None
        # Any other model gets its input as the files have it.
        self.is_ready_made = False

    @property
    def current(self) -> ReadSettings | None:
        """How the latest training records were read, or what a loaded model says of that."""
        return self._current

    def adopt(self, settings: ReadSettings | None) -> None:
        self._current = settings
        self.note_tables([] if settings is None else settings.slots)

    def note_tables(self, slots: list[Slot]) -> None:
        self.slot_tables |= {slot.name: slot.table for slot in slots}

    def propose(self, settings: ReadSettings) -> Proposal | None:
        """Adopts the settings of a load that is starting, unless that load only scores."""
        if self._current is not None and (settings.is_scoring or settings.unlabelled):
            return None
        proposal = Proposal(settings, self._current)
        self._current = settings
        return proposal

    def withdraw(self, proposal: Proposal) -> bool:
        """For a load that has failed, or the columns of a wrong file would be expected of the
        right one. Returns false if another schema has been adopted since."""
        is_current = self._current is proposal.settings
        if is_current:
            self._current = proposal.previous
        return is_current

    def number_slots(self, slot_ids: list[int], omitted: list[str]) -> None:
        """For later loads: the number that rows store for each slot, and slots not to embed."""
        self._slot_ids = slot_ids
        self._omitted = omitted

    def with_slot_numbers(self, settings: ReadSettings) -> ReadSettings:
        """A copy of a dataset's settings, with what `number_slots` was given."""
        return replace(settings, slot_ids=self._slot_ids, omitted=self._omitted)

    def complete(self, settings: ReadSettings) -> ReadSettings:
        """Gives resolved slots their tables, and the numbers that their rows have had so far."""
        settings = with_recipe(settings, self._current, is_ready_made=self.is_ready_made)
        if self.placement is not None:
            settings = self.placement.apply(settings)
        return settings if self._slot_ids else settings.numbered_after(self._current)
