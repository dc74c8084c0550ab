import gc

import pytest

import standin


@pytest.fixture
def controls():
    """Afterwards its settings are as they were, and nothing more is alive in the driver."""
    gc.collect()
    controls = standin.controls()
    before = {name: getattr(controls, name) for name, _ in controls._fields_}
    yield controls
    controls.pauses_other_threads = 0
    gc.collect()
    left = controls.live_objects, controls.live_bytes
    for name in before.keys() - {"live_objects", "live_bytes"}:
        setattr(controls, name, before[name])
    assert left == (before["live_objects"], before["live_bytes"])
