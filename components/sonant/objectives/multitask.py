"""The fine-tuning objective: a weighted sum of each step's active tasks."""

from sonant.dataset.batch import AudioBatch
from sonant.models.asr_model import AsrModel
from sonant.models.encoder import Encoder
from sonant.objectives.audio_tasks import (
    CODE_STRIDE,
    NUM_CODES,
    SpeechToCodesTask,
    compute_masked_speech_loss,
)
from sonant.objectives.finetune_batches import PairedBatch, TextBatch
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.kmeans import MfccKMeansQuantizer
from sonant.objectives.paired_tasks import compute_paired_loss, compute_text_loss
from sonant.objectives.phases import TaskWeights, get_active_tasks
from sonant.training.distributed import DistributedContext
from sonant.training.objective import Loss, Objective

LOSS_NAMES = "token phone consistency decoder transcript cross_attention distillation text masked_speech code"


class MultiTaskObjective(Objective):
    """Each micro-batch of `MultiTaskSampler` has one kind of data, which selects the tasks."""

    metric_names = tuple(f"{name}_loss" for name in LOSS_NAMES.split())
    auto_steps_scale = 6000

    def __init__(self, model: AsrModel, settings: FinetuneSettings, context: DistributedContext) -> None:
        super().__init__()
        self.model, self.network = model, model.network
        self.settings, self.context = settings, context
        self.task_weights: TaskWeights = {}
        self.codes = None
        if "speech_to_codes" in settings.tasks and model.network.decoder:
            quantizer = MfccKMeansQuantizer(NUM_CODES, self.encoder.spec, CODE_STRIDE)
            self.codes = SpeechToCodesTask(model.network.decoder, quantizer)

    @property
    def encoder(self) -> Encoder:  # type: ignore[override]
        return self.network.encoder

    def on_step_begin(self, step: int, steps: int) -> None:
        self.task_weights = get_active_tasks(self.settings.effective_phases, step, steps)
        if self.codes:
            self.codes.classes.reset_statistics()

    def forward(self, batch: PairedBatch | TextBatch | AudioBatch) -> Loss:
        if isinstance(batch, PairedBatch):
            return compute_paired_loss(self.model, batch, self.task_weights, self.settings)
        if isinstance(batch, TextBatch):
            return compute_text_loss(self.model, batch, self.task_weights, self.settings)
        loss = Loss(0)
        if weight := self.task_weights.get("masked_speech"):
            loss.merge(compute_masked_speech_loss(self.network, batch, weight))
        if (weight := self.task_weights.get("speech_to_codes")) and self.codes:
            loss.merge(self.codes(self.network, batch, weight))
        return loss

    def on_optimizer_step(self, progress: float) -> None:
        if self.codes:
            self.codes.classes.update_centroids(self.context)
