"""Steps by raw key in TensorFlow Recommenders Addons, compiled into a graph."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

from worker import Figures, serve
from workload import BATCH, DIM, SLOTS, THREADS, Workload


def raw(workload: Workload) -> Iterator[Figures]:
    # Not at the top, since they print to stdout as they load.
    import tensorflow as tf
    from tensorflow_recommenders_addons import dynamic_embedding as de

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    tf.config.threading.set_inter_op_parallelism_threads(THREADS)
    distinct = workload.array("distinct").view(np.int64)
    # The layer looks up each distinct key of a batch once.
    layer = de.keras.layers.Embedding(DIM, initializer=0.0, init_capacity=len(distinct), name="all")
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(0.05))
    grads = tf.random.normal((BATCH * SLOTS, DIM), stddev=1e-5)

    @tf.function(input_signature=[tf.TensorSpec([BATCH * SLOTS], tf.int64)])
    def step(keys: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            rows = layer(keys)
        weights = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(rows, weights, grads), weights, strict=True))
        return rows

    for start in range(0, len(distinct), BATCH * SLOTS):
        step(np.resize(distinct[start : start + BATCH * SLOTS], BATCH * SLOTS))
    assert layer.params.size() == len(distinct)
    batches = [tf.constant(keys.view(np.int64)) for keys in workload.raw_batches()]
    while True:
        start = perf_counter()
        for keys in batches:
            rows = step(keys)
        seconds = perf_counter() - start
        assert rows.numpy().any(), "the rows should have learned"
        yield {"speed": len(batches) * BATCH * SLOTS / seconds / 1e6}


if __name__ == "__main__":
    serve(raw)
