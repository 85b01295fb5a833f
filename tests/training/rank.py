"""The script of one of the two ranks that test_distributed.py starts."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import save_file

import sharded_jobs
import tiny
from sonant.features.store import FeatureStore
from sonant.objectives.finetune_batches import TextBatch

prepared, directory, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", timedelta(minutes=2), 2, rank)
context, results = tiny.make_context(rank=rank, world_size=2), {}

read_indices, get_item = [], FeatureStore.__getitem__
FeatureStore.__getitem__ = lambda store, index: read_indices.append(int(index)) or get_item(store, index)

for count in 1, 7:
    trainer = tiny.make_deterministic_finetuner(
        prepared, context, dev=tiny.load_dataset(prepared, "dev").select_subset(slice(count))
    )
    read_indices.clear()
    trainer.compute_gradient(tiny.load_first_examples(trainer, count))
    results[f"read indices {count}"] = torch.tensor(read_indices, dtype=torch.long)
    results[f"gradient {count}"] = tiny.flatten_gradients(trainer.objective)
    results[f"metrics {count}"] = torch.tensor(list(tiny.compute_dev_metrics(trainer).values()))

trainer = tiny.make_deterministic_finetuner(prepared, context)
tiny.limit_batch_size(trainer, 2 if rank == 0 else 7, in_backward=False)
trainer.compute_gradient(tiny.load_first_examples(trainer, 7))
results["gradient after retry"] = tiny.flatten_gradients(trainer.objective)
results["accumulate"] = torch.tensor(trainer.loader.accumulate)

# Large enough for two DDP buckets.
trainer = tiny.make_pretrainer(prepared, context, tiny.make_encoder(width=128, layers=4), accumulate=2)
with torch.profiler.profile() as profiler:
    trainer.compute_gradient(tiny.load_first_examples(trainer, 4))
for name in "c10d::allreduce_", "GluBackward0":
    starts = sorted(event.time_range.start for event in profiler.events() if event.name == name)
    results[name] = torch.tensor(starts, dtype=torch.float64)

trainer, updates = tiny.make_pretrainer(prepared, context, steps=10, batch_s=30, **tiny.CLUSTERS), []
tiny.inject_nan_loss(trainer, [5] if rank == 1 else [])
trainer.objective.register_forward_pre_hook(
    lambda module, _: updates.append(tiny.flatten_parameters(module.encoder))
)
trainer.fit()
results["before each step"], results["end"] = torch.stack(updates), tiny.flatten_parameters(trainer.objective)
results["centroids"] = trainer.objective.classes.totals

phases = [{"tasks": {"speech_to_text": {"share": 0.5}, "text_from_phonemes": {"share": 0.5}}}]
trainer = tiny.make_finetuner(
    prepared,
    context,
    steps=10,
    batch_s=60,
    layer_drop=0.5,
    freeze_steps=2,
    heads=tiny.JOINT_HEADS,
    phases=phases,
)
encoders, kinds = [], []
trainer.try_longest_batch()
trainer.objective.register_forward_pre_hook(
    lambda module, _: encoders.append(tiny.flatten_parameters(module.encoder))
)
trainer.objective.register_forward_pre_hook(
    lambda _, arguments: kinds.append(isinstance(arguments[0], TextBatch))
)
trainer.fit()
results["encoders"], results["kinds"] = torch.stack(encoders), torch.tensor(kinds)
results["joint end"] = tiny.flatten_parameters(trainer.objective)
results |= sharded_jobs.run_sharded_jobs(prepared, directory, rank)
save_file(results, directory / f"{rank}.safetensors")
