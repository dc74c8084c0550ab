"""The job that a plan suggests, and why it differs from the one that the user has given."""

from dataclasses import dataclass, field, replace
from typing import Any

from boxps._data.settings import ReadSettings
from boxps._dataset.setters import DatasetSettings
from boxps.trainer._job.options import Job, dataset_settings


@dataclass
class Advice:
    job: Job
    notes: list[str] = field(default_factory=list)

    def amend(self, note: str = "", /, **options: Any) -> None:
        self.job = replace(self.job, **options)
        self.notes += [note] * bool(note)

    def reading(self) -> ReadSettings:
        """The job's own settings, with no slot inferred yet."""
        dataset = DatasetSettings()
        dataset.update_settings(**dataset_settings(self.job))
        return dataset._dataset_options.reading  # noqa: SLF001  It has no loader to give them.
