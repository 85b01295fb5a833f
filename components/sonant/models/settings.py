"""Settings of the encoder, heads and attention decoder."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sonant.errors import SonantError
from sonant.utils.settings import Settings

Initializer = Literal[
    "torch", "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "chainer"
]
HeadChoice = Literal["pretrained", "ctc"]
Normalization = Literal["spectrum", "loudness", "global", "utterance_mean", "utterance_mean_variance", "none"]
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"layers": 4, "width": 128, "heads": 4},
    "small": {"layers": 6, "width": 192, "heads": 4},
    "medium": {"layers": 12, "width": 384, "heads": 6, "front_channels": (32, 64)},
    "base": {"layers": 12, "width": 768, "heads": 12, "expansion": 4, "front_channels": (64, 128)},
}


class SincSettings(Settings):
    filters: int = Field(128, ge=8, le=512)
    """Number of learnable band-pass filters."""
    scale: Literal["mel", "bark"] = "mel"
    """Frequency scale on which the filters are initially evenly spaced."""


class StartRecord(Settings):
    """The provenance of a model's pretrained weights, stored in its `config.json`."""

    name: str
    revision: str | None = None
    """The commit of a Hugging Face repository."""
    licence: str | None = None
    """As declared in the checkpoint's model card."""


class CtcHeadSettings(Settings):
    kept_layers: float = Field(0.75, gt=0, le=1)
    """Fraction of Whisper's encoder layers that is kept, from the input side."""
    layers: PositiveInt = 3
    """Number of new convolution and attention layers."""
    width: int = Field(160, ge=8, multiple_of=4)
    """Hidden size of the new layers."""


class EncoderSettings(Settings):
    start: str | None = Field(None, min_length=1)
    """Pretrained checkpoint: a Hugging Face name or directory, or a Sonant one. Sets the architecture."""
    head: HeadChoice = "pretrained"
    """`ctc` drops the CTC head or Whisper decoder of `start`, and trains a new CTC head."""
    ctc_head: CtcHeadSettings = CtcHeadSettings()
    """The layers that `head: ctc` adds to Whisper's encoder."""
    language: str | None = Field(None, min_length=1)
    """Language of the adapter and vocabulary of an MMS `start`. Unset: the corpus language."""
    size: Literal["tiny", "small", "medium", "base"] = "tiny"
    """Preset for layers x width: 4 x 128, 6 x 192, 12 x 384 or 12 x 768."""
    layers: PositiveInt = 4
    """Number of layers, each with convolution, attention and feed-forward."""
    width: PositiveInt = 128
    """Hidden size; a multiple of `heads`."""
    heads: PositiveInt = 4
    """Number of attention heads."""
    attention_every: PositiveInt = 1
    """Only every nth layer, counted from the top, has attention. The others take half the time."""
    expansion: PositiveInt = 3
    """Width of the feed-forward layers, as a multiple of `width`."""
    kernel_frames: PositiveInt = 7
    """Convolution kernel size, in 40 ms frames; odd."""
    front_channels: tuple[PositiveInt, PositiveInt] = (16, 32)
    """Channels of the two convolutions that subsample 10 ms frames to 40 ms."""
    front_end: Literal["log_mel", "sinc"] = "log_mel"
    """Filterbank type. `sinc` is learnable, and requires stored waveforms."""
    mel_bins: int = Field(80, ge=8, le=126)
    """Bins of `log_mel` for stored waveforms. Stored filterbanks use `featurize.bins`."""
    sinc: SincSettings = SincSettings()
    """The sinc pre-encoder."""
    normalize: Normalization = "spectrum"
    """CMVN mode; see docs/inputs.md. `loudness` removes only gain, and suits audio from one microphone."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Channel dropout probability on each residual branch."""
    initializer: Initializer = "torch"
    """Weight initialisation. `torch` is PyTorch's default for each layer."""

    @model_validator(mode="before")
    @classmethod
    def _apply_size_preset(cls, values: Any) -> Any:
        return SIZES.get(str(values.get("size")), {}) | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.kernel_frames % 2 == 0:
            raise ValueError(f"kernel_frames ({self.kernel_frames}) must be odd")
        return self

    def check_input(self, kind: str) -> None:
        """Raise if the front end does not support stored features of this `kind`."""
        if self.front_end == "sinc" and kind != "waveform" and not self.start:
            remedy = "Set featurize.kind to waveform" if kind == "fbank" else "Provide the corpus as audio"
            raise SonantError(
                f"encoder.front_end is sinc, which needs waveforms, but the features are {kind}. "
                f"{remedy}, or remove encoder.front_end."
            )


# For loading a checkpoint outside training.
INFERENCE_SETTINGS = EncoderSettings(dropout=0)


class DecoderSettings(Settings):
    layers: NonNegativeInt = 0
    """Number of attention decoder layers; 0 disables the decoder."""
    width: int = Field(128, ge=32, multiple_of=32)
    """Hidden size."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout probability on each residual branch."""
    tags: Literal["none", "prefix", "start"] = "none"
    """Target language tag: after the start token (`prefix`), or replacing it (`start`)."""


class HeadSettings(Settings):
    text_layers: NonNegativeInt = 0
    """Number of top encoder layers shared with phoneme input. With 0, the model cannot train on text."""
    bypass: bool = True
    """Also feed the lower layers' output to the shared layers. If false, they get only predicted phonemes."""
    decoder: DecoderSettings = DecoderSettings()
    """The attention decoder, used alongside the CTC head."""
