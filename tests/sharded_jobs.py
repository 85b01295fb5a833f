"""The FSDP jobs of each of the two ranks that test_distributed.py starts."""

from contextlib import suppress
from functools import partial

import torch

import tiny
from sonant.errors import SonantError
from sonant.models.serialization import save_encoder
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout

FINETUNE_SETTINGS = {"steps": 4, "batch_s": 12, "validations": 2, "accumulate": 2, "learning_rate": 1e-3}
PRETRAIN_SETTINGS = {"steps": 4, "layer_drop": 0.4, "freeze_steps": 1, "snapshots": 2} | tiny.CLUSTERS


class Interrupted(Exception):
    pass


def interrupt_at_step_3(step, steps, metrics):
    if step == 3:
        raise Interrupted
    return {}


def run_finetuning(prepared, context, output):
    """Deterministic, so that the number of ranks changes nothing but rounding."""
    save_encoder(tiny.make_encoder(dropout=0), encoder := context.scratch_directory / f"start-{context.rank}")
    settings = FinetuneSettings(**FINETUNE_SETTINGS, augment=tiny.NO_AUGMENTATION)
    paths = {"features": prepared / layout.FEATURES, "labels": prepared / layout.LABELS}
    return finetune(context, encoder=encoder, output=output, settings=settings, seed=0, **paths)


def run_sharded_jobs(prepared, directory, rank):
    make_context, results = partial(tiny.make_context, rank=rank, world_size=2, fsdp=True), {}

    for count in 1, 7:  # rank 1 needs a filler for its only micro-batch, or for its last
        context = make_context(activation_checkpointing=count == 7)
        trainer = tiny.make_deterministic_finetuner(prepared, context, accumulate=4)
        trainer.compute_gradient(tiny.load_first_examples(trainer, count))
        results[f"sharded gradient {count}"] = tiny.flatten_gradients(trainer.objective)
    state = [*trainer.objective.parameters(), *(x for x in trainer.updater.state_dict().values() if x.ndim)]
    results["local fraction"] = torch.tensor(
        sum(x.to_local().numel() for x in state) / sum(x.numel() for x in state)
    )

    context = make_context(directory / "finetune.safetensors", checkpoint_every_s=1e-9)
    history = run_finetuning(prepared, context, directory / "model")
    results["sharded dev loss"] = torch.tensor(
        [point["dev_loss"] for point in history if "dev_loss" in point]
    )

    def run_pretraining(name, is_interrupted=False):
        context = make_context(
            directory / f"{name}.safetensors", checkpoint_every_s=1e-9 if is_interrupted else 3600
        )
        encoder = tiny.make_encoder()
        trainer = tiny.make_pretrainer(prepared, context, encoder, **PRETRAIN_SETTINGS)
        if is_interrupted:
            trainer.callbacks[0].on_step_end = interrupt_at_step_3
        with suppress(Interrupted):
            trainer.fit()
        context.barrier()
        return tiny.flatten_parameters(encoder)

    results["uninterrupted"] = run_pretraining("uninterrupted")
    results["interrupted"] = run_pretraining("resumed", is_interrupted=True)
    results["resumed"] = run_pretraining("resumed")

    trainer = tiny.make_finetuner(prepared, make_context(), steps=1, validations=1, **tiny.ALL_TASKS)
    results["all tasks"] = trainer.train_step(step_data := next(trainer.loader.iter_steps(0, 1)))
    tiny.limit_batch_size(trainer, 0, in_backward=False)
    try:
        trainer.train_step(step_data)
    except SonantError as error:
        (directory / f"error-{rank}.txt").write_text(str(error))
    return results
