"""Loading MultiSlot text in Paddle's `InMemoryDataset`."""

from collections.abc import Iterator
from time import perf_counter

import paddle

from worker import Figures, resident_bytes, serve, warm_up
from workload import BATCH, DENSE, SLOTS, THREADS, Workload


def load(workload: Workload) -> Iterator[Figures]:
    paddle.enable_static()
    slots = [paddle.static.data("label", [-1, 1], "float32")]
    slots += [paddle.static.data("dense", [-1, DENSE], "float32")]
    slots += [
        paddle.static.data(f"s{slot}", [-1, 1], "int64", lod_level=1) for slot in range(SLOTS)
    ]
    data = paddle.distributed.InMemoryDataset()
    data.init(batch_size=BATCH, thread_num=THREADS, use_var=slots)
    data.set_filelist(workload.multislot_files)
    warm_up(workload.multislot_files)
    before = resident_bytes()
    start = perf_counter()
    data.load_into_memory()
    seconds = perf_counter() - start
    assert data.get_memory_data_size() == workload.records
    yield {
        "speed": workload.multislot_bytes / seconds / 1e6,
        "bytes": (resident_bytes() - before) / workload.records,
    }


if __name__ == "__main__":
    serve(load)
