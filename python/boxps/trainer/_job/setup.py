"""Makes the trainer and the dataset that a job's options describe."""

from boxps._model.instance import ModelInstance
from boxps.dataset import BoxPSDataset
from boxps.trainer._fit import Trainer, instance_of
from boxps.trainer._job.observer import Observer
from boxps.trainer._job.options import Job, dataset_settings


def trainer_of(job: Job, observer: Observer) -> Trainer:
    trainer = Trainer(
        job.model,
        model_options=job.model_options,
        hidden=job.hidden,
        learning_rate=job.learning_rate,
        dropout=job.dropout,
        precision=job.precision,
        cuda_graph=job.cuda_graph,
        negative_rate=job.negative_rate,
        dim=job.dim,
        share=job.share,
        keep_last=job.keep_last,
        device=job.device,
        threads=job.threads,
        seed=job.seed,
        config={**job.config, "dtype": job.row_dtype} if job.row_dtype else job.config,
    )
    observer.model_made(instance_of(trainer))
    return trainer


def dataset_of(job: Job, model: ModelInstance) -> BoxPSDataset:
    """It has no files yet."""
    dataset = BoxPSDataset(model.box)
    dataset.update_settings(**dataset_settings(job), shared_input=True)
    return dataset
