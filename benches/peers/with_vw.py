"""One pass of logistic regression from text in Vowpal Wabbit, which parses on a second thread."""

from collections.abc import Iterator
from time import perf_counter

import vowpalwabbit

from worker import Figures, serve, warm_up
from workload import Workload


def regression(workload: Workload) -> Iterator[Figures]:
    options = ["--data", str(workload.vw_file), "--loss_function", "logistic", "-b", "24"]
    warm_up([workload.vw_file])
    start = perf_counter()
    # Given a file, the constructor trains on it.
    model = vowpalwabbit.Workspace(arg_list=options, quiet=True)
    seconds = perf_counter() - start
    assert model.get_weighted_examples() == workload.records
    yield {
        "speed": workload.records / seconds / 1e3,
        "log_loss": model.get_sum_loss() / workload.records,
    }


if __name__ == "__main__":
    serve(regression)
