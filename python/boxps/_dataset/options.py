"""What a dataset's setters have set."""

import datetime
from dataclasses import dataclass, field

from boxps._batch import RankOffset
from boxps._data.settings import ReadSettings
from boxps._data.sources.files import FileSource
from boxps._distributed.inputs import Source
from boxps._engine import events


@dataclass
class DatasetOptions:
    reading: ReadSettings = field(default_factory=ReadSettings)
    source: Source = field(default_factory=FileSource)
    shared_input: bool | None = None
    date: datetime.date | None = None
    batch_size: int = 32
    pv_batch_size: int = 32
    enable_pv_merge: bool = False
    merge_by_sid: bool = True
    rank_offset: RankOffset = field(default_factory=RankOffset)
    candidate_size: int | None = None
    hooks: events.Attached = field(default_factory=dict)
