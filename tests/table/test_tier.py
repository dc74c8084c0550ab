import gc
import shutil

import numpy as np
import pytest

import boxps
from helpers import folder_bytes, push, run_python, sweep, train

pytestmark = pytest.mark.device

DIM = 32
KEYS = 40_000
# About a quarter of what those keys take.
LIMIT = 2_000_000


@pytest.fixture
def ssd(tmp_path):
    return tmp_path / "ssd"


@pytest.fixture
def pair(ssd):
    """Makes a wrapper in RAM and one under the limit, with the same rows."""

    def make(keys=KEYS, **settings):
        tiers = {}, {"memory_limit": LIMIT, "ssd_path": ssd}
        boxes = [boxps.BoxWrapper(DIM, config=boxps.Config(**settings, **tier)) for tier in tiers]
        for box in boxes:
            push(box, range(1, keys + 1), shows=np.arange(keys) % 4)
        return boxes

    return make


def records(seed, count, keys=KEYS + 5000):
    drawn = np.random.default_rng(seed).integers(1, keys, count).tolist()
    return [[[key], [key % 50 + 1]] for key in drawn]


@pytest.mark.parametrize("threshold", [0, 0.25])
def test_passes_with_preloads_shrinks_and_saves_give_the_same_bits(
    pair, dataset, tmp_path, threshold
):
    boxes = pair(embedx_threshold=threshold, show_click_decay_rate=0.9, delete_threshold=0.05)
    for number, box in enumerate(boxes):
        data = dataset(box, records(0, 6000), load=False)
        for done, _ in enumerate(data.passes(750)):
            sweep(box, data)
            data.end_pass()
            if done % 3 == 1:
                box.shrink_table()
                box.save_base(tmp_path / f"batch-{number}", tmp_path / f"base-{number}")
            box.save(tmp_path / f"batch-{number}")
    plain, tiered = (box.table for box in boxes)
    assert tiered.to_arrow() == plain.to_arrow()
    stats = tiered.stats()
    assert stats["ram_bytes"] <= LIMIT < plain.stats()["ram_bytes"]
    assert stats["ram_keys"] + stats["ssd_keys"] == len(plain)
    assert min(stats["ram_keys"], stats["ssd_keys"], stats["ssd_bytes_read"]) > 0

    # A checkpoint owes nothing to the tier, and can be loaded into one.
    for box, other in zip(boxes, "10", strict=True):
        box.load(tmp_path / f"batch-{other}")
    assert tiered.to_arrow() == plain.to_arrow()
    assert tiered.stats()["ram_bytes"] <= LIMIT


def test_passes_that_fit_only_one_at_a_time_take_turns(pair, dataset):
    boxes = pair()
    for box in boxes:
        first, second, third = (dataset(box, records(seed, 4000)) for seed in range(3))
        second.begin_pass()
        first.load_into_memory()
        sweep(box, second)
        second.end_pass()
        train(box, third)
        train(box, first)
    assert boxes[1].table.fingerprint() == boxes[0].table.fingerprint()
    assert boxes[1].table.stats()["ram_bytes"] <= LIMIT


@pytest.mark.cpu_only
class TestOnAnyDevice:
    def test_the_rows_give_way_as_the_index_grows(self, pair, dataset, ssd):
        boxes, sizes = pair(keys=0), []
        for box in boxes:
            data = dataset(box, [[[key], [key % 50 + 1]] for key in range(1, 50_000)], load=False)
            for _ in data.passes(500):
                sweep(box, data)
                sizes.append(box.table.stats()["ram_bytes"])
        assert boxes[1].table.fingerprint() == boxes[0].table.fingerprint()
        assert 0.8 * LIMIT < max(sizes[100:]) <= LIMIT

    def test_the_files_are_compacted_and_go_with_the_table(self, pair, ssd):
        box = pair(delete_threshold=1e9)[1]
        first = folder_bytes(ssd)
        for seed in range(6):
            push(box, range(1, KEYS + 1), seed=seed)
            assert box.table.stats()["ssd_bytes"] == folder_bytes(ssd) < 2.5 * first
        box.shrink_table()
        assert folder_bytes(ssd) == 0
        push(box, range(KEYS))
        del box
        gc.collect()
        assert list(ssd.iterdir()) == []

    def test_a_killed_process_leaves_files_that_the_next_clears_away(self, pair, ssd):
        plain, live = pair()
        code = """
            import os, sys, numpy as np
            config = boxps.Config(memory_limit=10**6, ssd_path=sys.argv[1])
            box = boxps.BoxWrapper(32, config=config)
            box.table.push(range(20_000), np.ones((20_000, 33)))
            os._exit(0)
        """
        run_python(code, ssd)
        assert folder_bytes(ssd) > live.table.stats()["ssd_bytes"]
        boxps.BoxWrapper(DIM, config=live.config)
        assert folder_bytes(ssd) == live.table.stats()["ssd_bytes"]
        assert live.table.fingerprint() == plain.table.fingerprint()

    def test_a_pass_that_cannot_fit_says_so_and_changes_nothing(self, pair, dataset):
        plain, box = pair()
        with pytest.raises(
            boxps.MemoryLimitError, match=f"memory_limit is {LIMIT}.*smaller passes"
        ):
            dataset(box, records(0, 20_000))
        with pytest.raises(boxps.MemoryLimitError, match=r"index needs.*shrink the table"):
            box.table.import_arrow({"key": np.arange(10**6, 10**6 + 100_000)})
        assert box.table.fingerprint() == plain.table.fingerprint()
        train(box, dataset(box, records(0, 1000)))

    def test_only_a_feed_brings_rows_back(self, pair):
        plain, box = pair()
        keys, before = np.arange(KEYS + 10), box.table.stats()
        np.testing.assert_array_equal(box.table.pull(keys), plain.table.pull(keys))
        assert box.table.stats()["ssd_keys"] == before["ssd_keys"]
        box.feed_pass("20260101", keys[-2000:])
        before = box.table.stats()
        np.testing.assert_array_equal(box.table.pull(keys[-2000:]), plain.table.pull(keys[-2000:]))
        assert box.table.stats() == before
        assert (before["keys"], before["reserved_rows"]) == (KEYS, 0)

    def test_idle_rows_go_first(self, pair, dataset):
        box = pair()[1]
        busy = [[[key], []] for key in range(1, 500)]
        for seed in range(12):
            if seed % 2:
                train(box, dataset(box, busy))
            train(box, dataset(box, records(seed, 700)))
        before = box.table.stats()["ssd_bytes_read"]
        dataset(box, busy)
        assert box.table.stats()["ssd_bytes_read"] == before

    def test_ageing_and_saves_leave_cold_rows_where_they_are(self, pair, tmp_path):
        box = pair(show_click_decay_rate=0.5)[1]
        box.save_base(tmp_path / "batch", tmp_path / "base", "20260101")
        before = box.table.stats()
        box.shrink_table()
        assert ": 0 rows" in box.save(tmp_path / "batch")
        assert box.table.stats() == before
        assert ": 0 rows" in box.save_base(tmp_path / "batch", tmp_path / "base", "20260102")
        assert box.table.stats()["ssd_bytes_written"] == before["ssd_bytes_written"]

    @pytest.mark.parametrize("harm", ["flip", "remove"])
    def test_a_damaged_tier_is_an_error_and_a_checkpoint_mends_it(
        self, pair, dataset, ssd, tmp_path, harm
    ):
        plain, box = pair()
        box.save(tmp_path / "model")
        for file in ssd.rglob("*.spill"):
            data = np.fromfile(file, np.uint8)
            data[::100] ^= 1
            data.tofile(file) if harm == "flip" else file.unlink()
        for call in (box.table.fingerprint, lambda: dataset(box, records(0, 100))):
            with pytest.raises(boxps.CheckpointError, match=r"\.spill"):
                call()
        box.load(tmp_path / "model")
        assert box.table.fingerprint() == plain.table.fingerprint()

    def test_a_spill_that_fails_loses_no_row(self, pair, dataset, ssd):
        plain, box = pair(keys=7000)
        (folder,) = ssd.iterdir()
        shutil.rmtree(folder)
        folder.touch()
        with pytest.raises(OSError, match=folder.name):
            dataset(box, records(0, 4000))
        assert box.table.fingerprint() == plain.table.fingerprint()
