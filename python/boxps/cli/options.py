"""Options that several commands take."""

import argparse

from boxps.trainer import Trainer, defaults

DEFAULT_DEVICE = "cpu"


def positive(text: str) -> int:
    try:
        if (number := int(text)) > 0:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default=DEFAULT_DEVICE,
        metavar="D",
        help="where to train: cpu (the default), cuda or cuda:N",
    )
    parser.add_argument(
        "--threads",
        type=positive,
        metavar="N",
        help="threads to use (default: all cores); only a torch network's result depends on it",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def make_trainer(model: str, options: argparse.Namespace) -> Trainer:
    trainer = Trainer(model, device=options.device, threads=options.threads, seed=options.seed)
    if defaults.MODELS[model].network:
        import torch

        # Left alone, torch ignores a container's quota of cores.
        torch.set_num_threads(trainer.box._native.threads)
    return trainer
