import json
import os
import re
import threading

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import boxps
from boxps import optim
from helpers import contents, folder_bytes, push, random_records, run_python, train, wait_until

RULES = [optim.AdaGrad, optim.StdAdaGrad, optim.Adam, optim.SharedAdam, optim.SGD, optim.Ftrl]
EDGE_KEYS = [0, 1, 2**63 - 1, 2**63, 2**64 - 1]


@pytest.fixture
def saved(box, tmp_path):
    """Two checkpoints, of which the second has rows, removals and tensors."""
    push(box, range(200))
    box.save(tmp_path / "model")
    push(box, range(190, 210))
    box.table.remove([3])
    box.save(tmp_path / "model", tensors={"w": np.arange(6.0)})
    return tmp_path / "model"


def latest(folder):
    return max(folder.glob("manifest-*.json"))


def edit_manifest(folder, edit):
    """Seals it again, as `docs/reference/stored-format.md` describes."""
    commit = json.loads(latest(folder).read_text())["commit"]
    edit(commit)
    text = json.dumps(commit)
    checksum = xxhash.xxh3_64_hexdigest(text.encode())
    latest(folder).write_text(
        f'{{"format": "boxps", "version": 1, "xxh3": "{checksum}", "commit": {text}}}'
    )


def assert_refused(folder, name, cause=""):
    box = boxps.BoxWrapper(4)
    push(box, [7, 1000])
    rows, files = box.table.to_arrow(), contents(folder)
    with pytest.raises(boxps.CheckpointError, match=f"{re.escape(name)}.*{cause}"):
        box.load(folder)
    assert (box.table.to_arrow(), contents(folder)) == (rows, files)


@pytest.mark.parametrize("rule", RULES)
def test_a_loaded_table_has_every_bit_and_goes_on_alike(rule, dataset, tmp_path):
    config = boxps.Config(optimizer=rule(), embedx_threshold=0.3, initial_range=0.1)
    box, other = (boxps.BoxWrapper(3, 2, config=config, threads=n) for n in (1, 5))
    push(box, EDGE_KEYS, shows=2**24 + 1)
    train(box, dataset(box, random_records(0, 200)))
    push(other, [123_456])
    box.save(tmp_path / "model")
    other.load(tmp_path / "model")
    assert other.table.to_arrow() == box.table.to_arrow()
    assert 0 < other.table.stats()["vectors"] == box.table.stats()["vectors"] < len(box.table)
    for each in (box, other):
        train(each, dataset(each, random_records(1, 200)))
    assert other.table.fingerprint() == box.table.fingerprint()


@pytest.mark.cpu_only
class TestOnAnyDevice:
    def test_a_new_process_goes_on_from_it(self, box, tmp_path):
        push(box, range(1, 101))
        box.save(tmp_path)
        code = """
            import sys, numpy as np
            box = boxps.BoxWrapper(4)
            box.initialize_gpu_and_load_model("", [], [], sys.argv[1])
            box.table.push(range(91, 111), np.ones((20, 5)))
            box.save(sys.argv[1])
        """
        run_python(code, tmp_path)
        before = box.table.pull(range(1, 91))
        box.load(tmp_path)
        assert len(box.table) == 110
        np.testing.assert_array_equal(box.table.pull(range(1, 91)), before)

    def test_the_documented_format_can_be_read_with_numpy_alone(self, box, saved):
        text = latest(saved).read_text()
        sealed, rows = json.loads(text), {}
        assert (
            xxhash.xxh3_64_hexdigest(text[text.index('"commit":') + 9 : -1].encode())
            == sealed["xxh3"]
        )
        table = sealed["commit"]["tables"]["default"]
        for layer in table["layers"]:
            for file in layer["removed"]:
                for key in np.fromfile(saved / file["name"], "<u8"):
                    rows.pop(key, None)
            for group, files in layer["rows"].items():
                dtype = [(c["name"], c["type"], (c["width"],)) for c in table["groups"][group]]
                for file in files:
                    data = (saved / file["name"]).read_bytes()
                    assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (
                        file["bytes"],
                        file["xxh3"],
                    )
                    rows |= {row["key"][0]: row for row in np.frombuffer(data, dtype)}
        names = ("show", "click", "embed_w", "embedx")
        read = [np.concatenate([rows[key][name] for name in names]) for key in sorted(rows)]
        assert sorted(rows) == box.table.to_arrow()["key"].to_pylist()
        np.testing.assert_array_equal(read, box.table.pull(sorted(rows)))
        tensors = safetensors.numpy.load_file(saved / sealed["commit"]["tensors"]["name"])
        assert tensors["w"].tolist() == [0, 1, 2, 3, 4, 5]

    def test_tensors_and_metadata_come_back(self, box, tmp_path):
        tensors = {
            "strided": np.arange(12, dtype=np.int16).reshape(3, 4).T,
            "scalar": np.float64(0.1),
            "é/mask": np.array([True, False]),
            "none": np.zeros((0, 3), np.float16),
        }
        metadata = {"file": os.fsdecode(b"caf\xe9"), "big": 2**70, "x": [0.1, None, {"a": "\n"}]}
        report = box.save(tmp_path, tensors=tensors, metadata=metadata | {"n": np.int64(3)})
        assert "\n" not in report
        loaded = box.initialize_gpu_and_load_model("", [], [], tmp_path)
        assert loaded.metadata == metadata | {"n": 3}
        assert loaded.tensors.keys() == tensors.keys()
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(loaded.tensors[name], tensor, strict=True)
        box.save(tmp_path)
        assert box.load(tmp_path) == ({}, {})

    @pytest.mark.parametrize(
        ("extras", "error"),
        [
            ({"tensors": {"a": {"step": 1}}}, TypeError),
            ({"tensors": {"a": np.array(["text"])}}, TypeError),
            ({"tensors": [np.ones(2)]}, TypeError),
            ({"metadata": {"a": object()}}, TypeError),
            ({"metadata": {1: "a"}}, TypeError),
            ({"metadata": {"auc": float("nan")}}, ValueError),
        ],
    )
    def test_what_would_need_pickle_is_refused_before_any_write(self, box, tmp_path, extras, error):
        with pytest.raises(error, match=next(iter(extras))[:6]):
            box.save(tmp_path / "model", **extras)
        assert not (tmp_path / "model").exists()

    def test_a_torch_optimizer_goes_on_as_if_it_had_not_stopped(self, box, tmp_path):
        import torch

        from boxps.torch import load_state, state_tensors

        def steps(model, optimizer):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.arange(6.0).reshape(2, 3).square()).sin().sum().backward()
                optimizer.step()

        models = [torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1)) for _ in "ab"]
        first, second = ((model, torch.optim.AdamW(model.parameters(), 0.1)) for model in models)
        steps(*first)
        box.save(tmp_path, tensors=state_tensors(*first))
        load_state(box.load(tmp_path).tensors, *second)
        steps(*first)
        steps(*second)
        torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)

    def test_a_save_writes_what_has_changed_and_the_folder_stays_bounded(self, tmp_path):
        config = boxps.Config(show_click_decay_rate=0.5, keep_checkpoints=2)
        box, other = (boxps.BoxWrapper(16, config=config) for _ in "ab")
        push(box, range(20_000))
        box.save(tmp_path / "a")
        full, added = folder_bytes(tmp_path / "a"), []
        for number in range(130):
            before = contents(tmp_path / "a") if number % 40 == 0 else None
            names = set((tmp_path / "a").iterdir())
            push(box, range(number * 150, number * 150 + 200), seed=number)
            box.table.remove([number * 97, number * 150])
            if number % 40 == 0:
                # Neither a decay nor a save elsewhere costs the next save anything.
                box.shrink_table()
                box.save(tmp_path / "b")
            box.save(tmp_path / "a")
            new = set((tmp_path / "a").glob("*.rows")) - names
            added.append(sum(path.stat().st_size for path in new) / full)
            assert folder_bytes(tmp_path / "a") < 3.2 * full
            if before is not None or added[-1] > 0.011:
                assert all(
                    contents(tmp_path / "a").get(p, d) == d for p, d in (before or {}).items()
                )
                other.load(tmp_path / "a")
                assert other.table.to_arrow() == box.table.to_arrow()
        assert sum(share > 0.011 for share in added) == 2
        assert len(list((tmp_path / "a").glob("manifest-*"))) == 2

    def test_a_table_that_changes_in_full_is_compacted(self, box, tmp_path):
        sizes = []
        for seed in range(12):
            push(box, range(2000), seed=seed)
            box.save(tmp_path)
            sizes.append(folder_bytes(tmp_path))
        assert max(sizes) < 4.5 * sizes[0]

    def test_an_earlier_commit_can_be_loaded_and_built_on(self, box, saved):
        box.load(saved, commit=1)
        assert len(box.table) == 200
        push(box, [500])
        assert ": 1 rows" in box.save(saved)
        rows = box.table.to_arrow()
        box.load(saved)
        assert box.table.to_arrow() == rows
        with pytest.raises(boxps.CheckpointError, match=r"no commit 9; those kept are \[1, 2, 3\]"):
            box.load(saved, commit=9)

    def test_a_folder_can_be_moved_and_a_users_files_stay(self, box, saved, tmp_path):
        own = {saved / name: b"mine" for name in ("notes.txt", "00000001-model.rows", "a.tmp")}
        for path, data in own.items():
            path.write_bytes(data)
        (saved / f"00000003-{'0' * 16}-0.rows").write_bytes(b"left by a crash")
        for _ in range(4):
            box.save(saved)
        assert own.items() <= contents(saved).items()
        assert b"left by a crash" not in contents(saved).values()
        other = boxps.BoxWrapper(4)
        other.load(saved.rename(tmp_path / "moved"))
        assert other.table.fingerprint() == box.table.fingerprint()

    def test_a_save_does_not_build_on_a_file_that_is_gone(self, box, saved):
        min(saved.glob("*.rows")).unlink()
        box.save(saved)
        fingerprint = box.table.fingerprint()
        box.load(saved)
        assert box.table.fingerprint() == fingerprint

    @pytest.mark.parametrize("harm", ["flip", "cut", "empty", "extend", "header", "remove"])
    def test_a_damaged_file_is_named_and_changes_nothing(self, saved, harm):
        files = [latest(saved), *saved.glob("0*")]
        assert {file.suffix for file in files} == {".json", ".rows", ".keys", ".safetensors"}
        # Without the latest manifest, the folder is as it was before that commit.
        for file in files[harm == "remove" :]:
            data = file.read_bytes()
            middle = len(data) // 2
            harmed = {
                "flip": data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :],
                "cut": data[:-1],
                "empty": b"",
                "extend": data + data,
                "header": b"\xff" * 8 + data[8:],
            }
            file.write_bytes(harmed[harm]) if harm in harmed else file.unlink()
            assert_refused(saved, file.name)
            file.write_bytes(data)

    def test_no_bit_of_a_manifest_goes_unchecked(self, box, saved):
        file = latest(saved)
        data = file.read_bytes()
        for position in [*range(80), *range(80, len(data), 11), len(data) - 1]:
            flipped = data[position] ^ 1 << position % 8
            file.write_bytes(data[:position] + bytes([flipped]) + data[position + 1 :])
            with pytest.raises(boxps.CheckpointError, match=file.name):
                box.load(saved)

    @pytest.mark.parametrize(
        ("edit", "cause"),
        [
            (lambda c: c["tensors"].update(bytes=2**63), "safetensors"),
            (lambda c: c["tensors"].update(name="../secret"), "not a data file"),
            (lambda c: c["tables"]["default"].update(keys=2**63), "it lists"),
            (lambda c: c["tables"]["default"].update(embedx_dim=2**60), "dimensions"),
            (lambda c: c["tables"]["default"]["groups"]["vectors"].pop(), "columns"),
            (lambda c: c["tables"].update(second=c["tables"]["default"]), "table 'second'"),
            (lambda c: c["requires"].append("int4"), "feature .int4.*upgrade"),
        ],
    )
    def test_a_manifest_is_not_believed_for_its_checksum(self, saved, edit, cause):
        edit_manifest(saved, edit)
        assert_refused(saved, str(saved), cause)

    def test_a_field_that_is_not_required_is_passed_over(self, box, saved):
        edit_manifest(saved, lambda commit: commit.update(later={"a": 1}))
        assert list(box.load(saved).tensors) == ["w"]

    def test_a_newer_version_is_neither_read_nor_written_over(self, box, saved):
        file = latest(saved)
        file.write_text(file.read_text().replace('"version":1', '"version":2'))
        assert_refused(saved, file.name, "version 2.*upgrade")
        with pytest.raises(boxps.CheckpointError, match="version 2"):
            box.save(saved)

    def test_only_another_width_or_kind_of_optimizer_is_refused(self, box, saved, write):
        for dims, config, cause in [
            ((5, 0), None, r"are \(4, 0\), and this wrapper's are \(5, 0\)"),
            ((2, 2), None, "dimensions"),
            ((4, 0), boxps.Config(embedx_optimizer=optim.Adam()), "vectors is AdaGrad.* is Adam"),
        ]:
            with pytest.raises(boxps.CheckpointError, match=f"{latest(saved).name}.*{cause}"):
                boxps.BoxWrapper(*dims, config=config).load(saved)
        other = boxps.BoxWrapper(4)
        with pytest.raises(boxps.CheckpointError, match="SGD"):
            other.initialize_gpu_and_load_model(write("optimizer.name = 'SGD'"), [], [], saved)
        assert other.config == boxps.Config()

        conf = write("embedx_threshold = 50\noptimizer.learning_rate = 0")
        other.initialize_gpu_and_load_model(conf, [], [], saved)
        assert other.table.fingerprint() == box.table.fingerprint()
        push(other, [5, 999])
        np.testing.assert_array_equal(other.table.pull([5])[0, 2:], box.table.pull([5])[0, 2:])
        assert other.table.stats()["vectors"] == len(other.table) - 1

    def test_a_missing_or_empty_folder_raises(self, box, tmp_path):
        with pytest.raises(FileNotFoundError, match="nowhere"):
            box.load(tmp_path / "nowhere")
        assert_refused(tmp_path, str(tmp_path), "no saved model")

    def test_a_folder_has_one_writer(self, box, saved):
        code = """
            import sys
            try:
                boxps.BoxWrapper(4).save(sys.argv[1])
            except boxps.CheckpointError as error:
                print(error)
        """
        with boxps._saving.for_writing(saved):
            assert "locked by another writer" in run_python(code, saved)
            box.load(saved)
        assert run_python(code, saved) == ""

    def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(self, saved):
        code = """
            import resource, sys, numpy as np
            box = boxps.BoxWrapper(4)
            box.load(sys.argv[1])
            box.table.push(range(5000), np.ones((5000, 5)))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, -1))
            try:
                box.save(sys.argv[1])
            except boxps.CheckpointError as error:
                print(error)
        """
        before = contents(saved)
        message = run_python(code, saved)
        assert re.search(
            r"\.rows: cannot be written: File too large.*earlier saves are whole", message
        )
        assert contents(saved) == before

    def test_a_save_among_pushes_has_the_rows_of_one_moment(self, tmp_path):
        config = boxps.Config(optimizer=optim.SGD(learning_rate=1, weight_bounds=(-1e9, 1e9)))
        box, other = (boxps.BoxWrapper(4, config=config) for _ in "ab")
        is_over = threading.Event()

        def keep_pushing():
            while not is_over.is_set():
                box.table.push(np.arange(10_000), -np.ones((10_000, 5)))

        threads = [threading.Thread(target=keep_pushing) for _ in range(4)]
        for thread in threads:
            thread.start()
        try:
            for least in range(1, 40, 8):
                wait_until(lambda least=least: box.table.pull([0])[0, 0] > least)
                box.save(tmp_path)
                other.load(tmp_path)
                rows = other.table.pull(np.arange(10_000))
                assert set(rows[:, [0, 2]].flat) == {rows[0, 0]}
        finally:
            is_over.set()
            for thread in threads:
                thread.join()


def test_saves_wait_for_the_end_of_a_pass_and_loads_for_its_release(box, dataset, saved, pipe):
    data = dataset(box, [[[1], [9999]]])
    assert ": 0 rows" in box.save(saved)
    with pytest.raises(boxps.StateError, match="release_memory"):
        box.load(saved)
    data.begin_pass()
    for call in (box.save, box.load, box.save_delta, lambda _: box.shrink_table()):
        with pytest.raises(boxps.StateError, match="pass is open"):
            call(saved)
    data.end_pass()
    box.load(saved)
    train(box, data)
    assert ": 2 rows" in box.save(saved)

    data = dataset(box, pipe, load=False)
    data.preload_into_memory()
    box.save(saved)
    with pytest.raises(boxps.StateError, match="loading"):
        box.load(saved)
    data.release_memory()
    box.load(saved)


def test_a_full_save_shares_no_file_with_earlier_ones(box, saved):
    earlier = list(saved.glob("*.rows"))
    box.save(saved, full=True)
    for file in earlier:
        file.unlink()
    restored = boxps.BoxWrapper(4)
    restored.load(saved)
    assert restored.table.fingerprint() == box.table.fingerprint()


def test_a_load_starts_over_if_its_commit_is_retired_meanwhile(box, saved, monkeypatch):
    def load_late(table, commit):
        monkeypatch.undo()
        push(box, [7])
        for _ in range(3):
            box.save(saved, full=True)
        boxps._core.load(table, commit)

    monkeypatch.setattr(boxps._core, "load", load_late)
    restored = boxps.BoxWrapper(4)
    restored.load(saved)
    assert restored.table.fingerprint() == box.table.fingerprint()


def test_notes_that_a_later_release_has_added_are_passed_over(write, tmp_path):
    def add_notes(commit):
        notes = commit["notes"]
        config, schema, run = notes["config"], notes["schema"], notes["trainer"]["run"]
        for part in (config, config["optimizer"], schema, schema["slots"][0], run["position"]):
            part["from_the_future"] = 1

    job = boxps.trainer.Job([write("label,a\n1,x\n", ".csv")], out=tmp_path / "run")
    boxps.trainer.run_job(job)
    edit_manifest(job.out, add_notes)
    assert boxps.trainer.run_job(job).resumed_passes == 1
    assert len(boxps.trainer.Trainer.load(job.out).box.table) == 1
