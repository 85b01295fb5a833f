"""The training loop, for any objective and any world size."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sonant.dataset.loader import StepData, StepLoader
from sonant.dataset.sampler import StepSampler
from sonant.errors import SonantError
from sonant.training.blocks import BlockExecutor
from sonant.training.callbacks import Callback, is_interval_step
from sonant.training.checkpoints import Checkpointer, TrainerState
from sonant.training.data_parallel import GradientAccumulator
from sonant.training.distributed import DistributedContext
from sonant.training.objective import Objective, TrainingError
from sonant.training.optimizer import ParameterUpdater, get_learning_rate
from sonant.training.settings import LoopSettings
from sonant.training.sizing import get_batch_scale, get_training_size
from sonant.training.throughput import ThroughputMeter

MetricHistory = list[dict[str, float]]

NUM_LOG_STEPS = 100

MAX_CONSECUTIVE_FAILURES = 10

# Shorter runs would not recover the compilation time.
MIN_COMPILED_STEPS = 2000


class Trainer:
    def __init__(
        self,
        objective: Objective,
        sampler: StepSampler,
        settings: LoopSettings,
        seed: int,
        context: DistributedContext,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.accumulator = _create_accumulator(objective.train(), context)
        # Under FSDP, this is a sharded copy. The argument has the trained weights once `fit` returns.
        self.objective = objective = self.accumulator.module.objective
        self.settings, self.seed, self.context, self.callbacks = settings, seed, context, callbacks
        self.loader = StepLoader(
            sampler, seed, settings.accumulate, context.rank, context.world_size, context.is_sharded
        )
        if settings.layer_drop:
            objective.encoder.blocks.layer_drop = settings.layer_drop
        self.encoder_parameters = [p for p in objective.encoder.parameters() if p.requires_grad]
        self.updater = ParameterUpdater(objective, settings, context.dtype)
        self.metric_names = self.accumulator.module.metric_names
        self.meter = ThroughputMeter(sampler, context.device)
        self._set_state(TrainerState(batch_scale=get_batch_scale(sampler, settings, context)))
        is_long_gpu_run = context.device.type != "cpu" and self.total_steps >= MIN_COMPILED_STEPS
        is_compiled = {"auto": is_long_gpu_run, "always": True, "never": False}[context.compute.compile]
        self.blocks = BlockExecutor(objective, is_compiled, context.compute.activation_checkpointing)
        self._unread_sums: list[Tensor] = []

    def fit(self) -> MetricHistory:
        """Train to `total_steps`, resuming from `context.checkpoint_path` if it exists."""
        checkpointer = Checkpointer(
            self.context.checkpoint_path, self._get_state_tensors(), self.context.is_main_process
        )
        if state := checkpointer.load_latest(self.context.log_message):
            self._set_state(state)
            self.context.log_message(f"resuming after step {state.step} of {self.total_steps}")
        if self.state.batch_scale != 1:
            self.context.log_message(
                "sized for GPUs: batch_s {:.0f}, learning_rate {:.3g}, steps {}".format(*self.size)
            )
        try:
            if self.context.device.type != "cpu" and self.state.step < self.total_steps:
                self.try_longest_batch()
            self._run_steps(checkpointer)
        except TrainingError as error:
            raise SonantError(f"step {self.state.step}: {error} {self._describe_last_checkpoint()}") from None
        finally:
            checkpointer.wait_for_write()
        self.accumulator.update_original()
        return self.state.metric_history

    def train_step(self, step_data: StepData) -> Tensor:
        """Run one update. Returns each metric's sum and count, [metrics, 2], or NaNs if it was skipped."""
        self.state.step = step_data.step
        sums = self.compute_gradient(step_data)
        is_finite = self.updater.apply_gradients(self._get_learning_rate(), sums[0, 0])
        self.objective.on_optimizer_step(self.state.step / self.total_steps)
        return sums.where(is_finite, torch.nan)

    def compute_gradient(self, step_data: StepData) -> Tensor:
        """Set each `grad` to the global batch's mean gradient. Returns each metric's sum and count."""
        sums = self.context.all_reduce_sum(self._accumulate_with_retries(step_data, reduce=True))
        self.updater.unscale_gradients(sums[0, 1].clamp(min=1) / self.context.world_size)
        return sums

    def try_longest_batch(self) -> None:
        """Find memory and compilation problems before the first update. Changes no parameter."""
        longest = self.loader[self.total_steps, self.loader.sampler.get_longest_batches()]
        self._accumulate_with_retries(longest, reduce=False)
        # An empty reduction resets DDP's record of used parameters.
        self.accumulator.accumulate_gradients([], self.updater.loss_scale)

    def _accumulate_with_retries(self, step_data: StepData, reduce: bool) -> Tensor:
        """A retry precedes all of the step's collectives, so each rank decides alone. FSDP cannot retry."""
        self.updater.clear_gradients()
        while True:
            try:
                return self._accumulate(step_data, reduce)
            except torch.OutOfMemoryError:
                self._reduce_memory_use(step_data)
            except Exception as error:  # an error unrelated to compilation recurs in eager mode
                if not self.blocks.is_compiled or self.context.is_sharded or isinstance(error, SonantError):
                    raise
                self.blocks.is_compiled = False
                self.context.log_fn(
                    f"torch.compile failed, so training continues in eager mode: {error!r:.300}"
                )
            self.updater.zero_gradients()  # not None, since DDP has recorded these parameters as used
            step_data = self.loader[step_data.step, step_data.indices]

    def _accumulate(self, step_data: StepData, reduce: bool) -> Tensor:
        step = step_data.step
        # Reseed at each step, so that exact resume needs no RNG state in the checkpoint.
        torch.manual_seed(int(np.random.default_rng([self.seed, step, self.context.rank]).integers(2**63)))
        if self.context.is_sharded:
            shared_seed = int(np.random.default_rng([self.seed, step]).integers(2**63))
            self.objective.encoder.blocks.layer_drop_generator = torch.Generator().manual_seed(shared_seed)
        self.objective.on_step_begin(step, self.total_steps)
        for parameter in self.encoder_parameters:
            parameter.requires_grad = not 0 < step <= self.settings.freeze_steps
        with self.blocks.override_forward(suppress_errors=self.context.is_sharded):
            return self.accumulator.accumulate_gradients(
                step_data.micro_batches, self.updater.loss_scale, reduce
            )

    def _reduce_memory_use(self, step_data: StepData) -> None:
        if self.context.is_sharded:  # the other ranks are inside a collective
            raise TrainingError(
                "out of memory with compute.fsdp, which cannot repeat a step. Raise accumulate or "
                "compute.workers, or set compute.activation_checkpointing."
            )
        shard_size = math.ceil(max(map(len, step_data.indices.values())) / self.context.world_size)
        if self.loader.accumulate < shard_size:
            self.loader.accumulate *= 2
            remedy = f"accumulate {self.loader.accumulate}"
        elif not self.blocks.checkpoints_activations:
            self.blocks.checkpoints_activations, remedy = True, "activation checkpointing"
        else:
            raise TrainingError(
                "out of memory on a single utterance. Set compute.fsdp on several GPUs, raise "
                "frozen_layers, or use shorter utterances, a smaller encoder or a larger GPU."
            )
        self.context.log_fn(f"out of memory on rank {self.context.rank}; continuing with {remedy}")

    def _set_state(self, state: TrainerState) -> None:
        sampler = self.loader.sampler
        self.state, sampler.batch_scale = state, state.batch_scale
        self.size = get_training_size(
            sampler, self.settings, self.objective.auto_steps_scale, state.batch_scale
        )
        self.total_steps = self.size.steps

    def _get_learning_rate(self) -> float:
        scale = self.size.learning_rate / self.settings.learning_rate
        return scale * get_learning_rate(self.state.step, self.total_steps, self.settings)

    def _run_steps(self, checkpointer: Checkpointer) -> None:
        context = self.context
        with self.accumulator.expose_parameters(is_needed=True):
            for callback in self.callbacks:
                callback.on_train_begin(self.state.step)
        saved_at = time.monotonic()
        steps = self.loader.iter_steps(self.state.step, self.total_steps, context.device.type != "cpu")
        with closing(steps):
            for step_data in self.meter.track_steps(steps):
                self._unread_sums.append(self.train_step(step_data))
                self._end_step()
                is_due = time.monotonic() - saved_at > context.compute.checkpoint_every_s
                if self.accumulator.synchronize_flag(context.is_main_process and is_due):
                    self._save_checkpoint(checkpointer)
                    saved_at = time.monotonic()

    def _end_step(self) -> None:
        state, metrics = self.state, {}
        is_log_step = is_interval_step(state.step, self.total_steps, NUM_LOG_STEPS)
        if is_log_step or state.step % MAX_CONSECUTIVE_FAILURES == 0:
            self._read_sums()
        if is_log_step:
            pairs = zip(self.metric_names, state.sums, strict=False)  # empty if every update was skipped
            metrics = {name: total / count for name, (total, count) in pairs if count}
            metrics["learning_rate"] = self._get_learning_rate()
            state.sums = []
        is_needed = any(each.reads_parameters(state.step, self.total_steps) for each in self.callbacks)
        with self.accumulator.expose_parameters(is_needed):
            for callback in self.callbacks:
                metrics |= callback.on_step_end(state.step, self.total_steps, metrics)
        if metrics:
            state.metric_history.append({"step": state.step} | metrics)
        if is_log_step:
            metrics |= self.meter.pop_metrics() | {
                "batch_s": self.size.batch_s,
                "accumulate": self.loader.accumulate,
            }
        if self.context.is_main_process:
            self.context.report_progress(state.step, self.total_steps, metrics)

    def _read_sums(self) -> None:
        """Copy the recent steps' metrics to the host: the loop's only synchronisation with the device."""
        state, unread = self.state, self._unread_sums
        self._unread_sums = []
        for step, sums in enumerate(
            torch.stack(unread).tolist() if unread else [], state.step - len(unread) + 1
        ):
            if math.isnan(sums[0][0]):
                self._record_failure(step)
            else:
                state.failures_in_a_row, state.sums = 0, np.add(state.sums or 0, sums).tolist()

    def _record_failure(self, step: int) -> None:
        self.state.failures_in_a_row += 1
        reason = "the loss or its gradient is not finite"
        if self.state.failures_in_a_row == MAX_CONSECUTIVE_FAILURES:
            raise TrainingError(
                f"{reason} {MAX_CONSECUTIVE_FAILURES} consecutive times. Lower learning_rate."
            )
        if self.context.dtype != torch.float16:  # where the loss scale overflows periodically by design
            self.context.log_message(f"step {step}: {reason}; the update is skipped")

    def _get_state_tensors(self) -> dict[str, Tensor]:
        owners: list[Any] = [self.objective, self.updater, *self.callbacks]
        return {
            f"{index}/{name}": tensor
            for index, owner in enumerate(owners)
            for name, tensor in owner.state_dict().items()
        }

    def _save_checkpoint(self, checkpointer: Checkpointer) -> None:
        self._read_sums()
        is_valid = self.context.is_main_process and not self.state.failures_in_a_row
        with self.accumulator.expose_parameters(is_valid):
            is_valid = is_valid and all(each.should_checkpoint() for each in self.callbacks)
        if self.accumulator.synchronize_flag(is_valid):
            self.state.saved_step = self.state.step
            checkpointer.save(self.state)

    def _describe_last_checkpoint(self) -> str:
        if not self.state.saved_step:
            return "There is no good checkpoint."
        return f"The last good checkpoint, of step {self.state.saved_step}, is {self.context.checkpoint_path}"


def _create_accumulator(objective: Objective, context: DistributedContext) -> GradientAccumulator:
    if not context.is_sharded:
        return GradientAccumulator(objective, context)
    from sonant.training.fsdp import ShardedGradientAccumulator  # imports FSDP, which takes a second

    return ShardedGradientAccumulator(objective, context)
