"""A user's network in a `Trainer` whose steps are queued."""

import numpy as np
import pytest
import torch

from boxps._model.queued.graph import StepGraph
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of
from networks import Noisy, two_labels

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("torch_device")]


class Unscheduled(Noisy):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05, fused=True)


def trained(network, device, *, fused=True, bad_records=(), **options):
    frame = two_labels(400, 0).to_pandas()
    frame.loc[list(bad_records), "price"] = 99
    trainer = Trainer(
        network,
        model_options={"dropout": 0, "fused": fused},
        label="click,buy",
        device=device,
        config={"skip_bad_gradients": True},
        **options,
    )
    return trainer, trainer.fit(frame, batch_size=20)


@pytest.mark.parametrize("fused", [True, False])
def test_a_failed_step_takes_the_scheduler_back(fused):
    (cpu, expected), (gpu, found) = (
        trained(Noisy, device, fused=fused, bad_records=(65, 170, 399))
        for device in ("cpu", "cuda")
    )
    on_cpu, on_gpu = (instance_of(one).dense.schedule.scheduler for one in (cpu, gpu))
    assert found.skipped_batches == 3
    assert on_gpu.last_epoch == 17
    assert on_gpu.get_last_lr() == on_cpu.get_last_lr()
    test = two_labels(50, 1)
    assert np.allclose(gpu.predict(test), cpu.predict(test), atol=1e-4)
    assert found.labels["buy"].log_loss == pytest.approx(expected.labels["buy"].log_loss, 1e-4)


def test_it_is_captured_only_on_request_and_not_with_a_scheduler(monkeypatch):
    calls, run = [], StepGraph.run
    monkeypatch.setattr(StepGraph, "run", lambda *given: calls.append(1) or run(*given))
    _, plain = trained(Unscheduled, "cuda")
    with pytest.warns(RuntimeWarning, match="its scheduler changes"):
        trained(Noisy, "cuda", cuda_graph=True)
    assert not calls
    _, captured = trained(Unscheduled, "cuda", cuda_graph=True)
    assert len(calls) == 19
    assert captured.labels["buy"].log_loss == pytest.approx(plain.labels["buy"].log_loss, 1e-5)
