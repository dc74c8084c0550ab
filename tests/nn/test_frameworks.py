"""Converted models in Lightning and accelerate, against the same runs in plain torch."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import boxps
from rankers import SGD, Ranker, assert_same_state, assert_same_weights, batches, sgd

pytestmark = [
    pytest.mark.cpu_only,
    # They advise on workers and loggers, and call names that torch has deprecated.
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def lightning_module(config, make_optimizer):
    """`config` is `False` for plain torch."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Ranker()
            if config is not False:
                self.model = boxps.nn.convert(self.model, config=config)

        def training_step(self, batch):
            return self.model(*batch)

        def validation_step(self, batch):
            self.log("loss", self.model(*batch))

        def configure_optimizers(self):
            optimizer = make_optimizer(self)
            if config is not False:
                optimizer = boxps.torch.SparseOptimizer(self, optimizer)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    return Module


def fit(module, folder, epochs, resume=None, ids=50, **options):
    import lightning

    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    data = DataLoader(batches(6, ids=ids), batch_size=None)
    trainer.fit(module, data, data, ckpt_path=resume)
    return trainer.checkpoint_callback.best_model_path


def test_lightning_takes_the_steps_of_plain_torch(tmp_path):
    modules = [lightning_module(config, sgd)() for config in (SGD, False)]
    for number, module in enumerate(modules):
        fit(module, tmp_path / str(number), 3)
    assert_same_weights(*modules)


def test_lightning_resumes_from_its_checkpoint_to_the_same_bits(tmp_path):
    def make():
        return lightning_module(None, lambda module: torch.optim.Adam(module.parameters()))

    options = {"ids": 90, "precision": "bf16-mixed", "gradient_clip_val": 0.1}
    fit(unbroken := make()(), tmp_path / "unbroken", 4, **options)
    path = fit(first := make()(), tmp_path / "first", 2, **options)
    fit(resumed := make()(), tmp_path / "resumed", 4, path, **options)
    assert_same_state(resumed, unbroken)
    assert len(unbroken.state_dict()["model.user.ids"]) > 50
    assert_same_state(make().load_from_checkpoint(path), first)


def test_accelerate_takes_the_steps_of_plain_torch_and_restores_its_state(tmp_path):
    # accelerate needs a later one than it declares.
    pytest.importorskip("safetensors", minversion="0.4.3")
    from accelerate import Accelerator

    def run(model, is_converted, folder):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = sgd(model)
        if is_converted:
            optimizer = boxps.torch.SparseOptimizer(model, optimizer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        for number, batch in enumerate(batches(10)):
            if number in (4, 8):
                (accelerator.save_state if number == 4 else accelerator.load_state)(folder)
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    plain = Ranker()
    plain.history.weight = copy.deepcopy(plain.item.weight)
    ours = boxps.nn.convert(copy.deepcopy(plain), config=SGD)
    run(plain, False, tmp_path / "plain")
    run(ours, True, tmp_path / "ours")
    assert_same_weights(ours, plain)
