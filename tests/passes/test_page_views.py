import numpy as np
import pytest
import torch

import boxps
from boxps.torch import RankAttention, fused_seqpool_cvm
from helpers import bags

pytestmark = pytest.mark.device

# PaddleBox's own test records: a logkey's last 21 digits, and the keys of x and y.
RECORDS = [
    *[(f"1950{rank}ad7429505f714c1d", rank, 10 - rank) for rank in (1, 2, 3)],
    ("0de01ad7429505f714c2d", 4, 6),
    ("0df01ad7429505f714c3d", 5, 5),
    ("0df02ad7429505f714c3d", 6, 4),
    *[(f"2220{rank}ad7429505f715c1d", rank, rank) for rank in (1, 2, 3)],
    *[(f"2210{rank}ad7429505f714ccd", 3 + rank, 3 + rank) for rank in (1, 2, 3)],
    ("22104ad7429505f714ccd", 6, 7),
]
LINES = [f"1 1702f830eee{logkey} 1 {x} 1 {y}\n" for logkey, x, y in RECORDS]
SETTINGS = {"parse_logkey": True, "enable_pv_merge": True, "rank_offset": "rank_offset"}


@pytest.fixture
def data(box, write):
    data = boxps.BoxPSDataset(box)
    data.init(batch_size=10, pv_batch_size=10, merge_by_sid=True, thread_num=1, **SETTINGS)
    data.set_use_var([boxps.Slot("x"), boxps.Slot("y")])
    data.set_filelist([write("".join(LINES[:6])), write("".join(LINES[6:]))])
    data.load_into_memory()
    return data


def matrix(rows, width=7):
    expected = np.full((13, width), -1, np.int32)
    for number, row in rows.items():
        expected[number] = row
    return expected


@pytest.mark.parametrize(
    ("merge_by_sid", "page_views", "rows"),
    [
        (True, 5, {4: [1, 1, 4, 2, 5, -1, -1], 5: [2, 1, 4, 2, 5, -1, -1]}),
        (False, 13, {4: [1, 1, 4, -1, -1, -1, -1], 5: [2, -1, -1, 2, 5, -1, -1]}),
    ],
)
def test_paddlebox_s_records_give_its_page_views_and_matrix(data, merge_by_sid, page_views, rows):
    data.update_settings(merge_by_sid=merge_by_sid, pv_batch_size=13)
    assert data.get_pv_data_size() == 0
    data.preprocess_instance(shuffle=False)
    data.begin_pass()
    (batch,) = data
    assert (data.get_pv_data_size(), data.get_memory_data_size()) == (page_views, 13)
    expected = matrix({3: [1, 1, 3, -1, -1, -1, -1]} | rows)
    np.testing.assert_array_equal(batch["rank_offset"], expected, strict=True)
    assert batch["search_id"][0, 0] == 12498660291035352093
    assert batch["cmatch"][:, 0].tolist() == [405] * 3 + [222, 223, 223] + [546] * 3 + [545] * 4
    assert batch["cmatch_rank"][5, 0] == 223 << 32 | int(batch["rank"][5, 0]) == 223 << 32 | 2
    assert batch["ins_id"] == [line.split()[1] for line in LINES]


def test_which_records_are_ranked_can_be_set(data):
    data.set_rank_offset("ranks", cmatches=[545], max_rank=2)
    data.preprocess_instance(shuffle=False)
    data.begin_pass()
    (batch,) = data
    expected = matrix({9: [1, 1, 9, 2, 10], 10: [2, 1, 9, 2, 10]}, 5)
    assert torch.equal(batch.tensor("ranks"), torch.tensor(expected))


@pytest.mark.parametrize("settings", [{}, {"merge_by_sid": False}, {"enable_pv_merge": False}])
def test_after_a_join_and_an_update_each_occurrence_has_counted_one_show(box, data, settings):
    data.update_settings(**settings)
    attention, sizes = RankAttention(14, 1), {0: [], 1: []}

    def model(batch):
        sizes[box.phase].append(len(batch))
        cvm = torch.ones(len(batch), 2)
        pooled = torch.cat(fused_seqpool_cvm([batch["x"], batch["y"]], "sum", cvm), 1)
        ranked = attention(pooled, batch["rank_offset"]) if "rank_offset" in batch else 0
        return (pooled.sum(1, keepdim=True) + attention.rank_param.sum() + ranked).mean()

    optimizer = torch.optim.SGD(attention.parameters(), 0.1)
    data.set_current_phase(1)
    data.preprocess_instance()
    data.begin_pass()
    boxps.train_from_dataset(model, data, optimizer, update_sparse=False)
    assert len(box.table) == 0
    data.set_current_phase(0)
    data.postprocess_instance()
    assert data.get_pv_data_size() == 0
    for _ in range(2):
        boxps.train_from_dataset(model, data, optimizer)
    data.end_pass(True)
    assert sizes == {1: [10, 3] if settings else [13], 0: [10, 3] * 2}
    shows = np.bincount([key for _, *keys in RECORDS for key in keys])
    np.testing.assert_array_equal(box.table.pull(range(10))[:, 0], shows)


def test_shuffled_page_views_stay_whole_and_their_matrix_follows_them(box, dataset):
    random = np.random.default_rng(0)
    views, ranks = random.integers(0, 3000, 10_000), random.integers(0, 5, 10_000)
    lines = [f"1 {0:011x}0de{ranks[n]:02x}{view:016X} 1 {n + 1}\n" for n, view in enumerate(views)]
    data = dataset(box, "".join(lines), ["a"], pv_batch_size=7, **SETTINGS)
    data.preprocess_instance(seed=1)
    data.local_shuffle()
    data.begin_pass()
    batches, seen = [], []
    boxps.infer_from_dataset(lambda batch: batches.append(batch) or {}, data)
    for batch in batches:
        numbers = np.ravel(bags(batch["a"])) - 1
        own = list(dict.fromkeys(views[numbers]))
        assert len(own) == 7 or batch is batches[-1]
        assert numbers.tolist() == [n for view in own for n in np.flatnonzero(views == view)]
        for row, number in zip(batch["rank_offset"], numbers, strict=True):
            expected = np.full(7, -1)
            for place in np.flatnonzero(views[numbers] == views[number]):
                if 1 <= ranks[number] <= 3 and 1 <= (rank := ranks[numbers[place]]) <= 3:
                    expected[[0, 2 * rank - 1, 2 * rank]] = ranks[number], rank, place
            assert row.tolist() == expected.tolist()
        seen += own
    assert sorted(seen) == np.unique(views).tolist()
    assert seen != list(dict.fromkeys(views))


def test_only_the_join_phase_has_page_views_and_the_matrix(box, data, dataset):
    data.preprocess_instance()
    data.begin_pass()
    box.flip_phase()
    first, _ = data
    assert (len(first), "rank_offset" in first) == (10, False)
    with pytest.raises(KeyError, match="join phase"):
        first["rank_offset"]
    with pytest.raises(ValueError, match=r"set_parse_logkey\(True\)"):
        dataset(box, "1 1 1 2\n", enable_pv_merge=True).preprocess_instance()
