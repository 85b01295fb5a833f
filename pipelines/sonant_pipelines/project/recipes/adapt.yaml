# Adapts a pretrained model to your corpus: the best choice for a few hours of speech or less.
# Sonant's docs/adapting.md explains it. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    $sources
  dev_share: 0.1  # fraction of speakers, if no source is a dev set
  test_share: 0.1

label: {}  # the pretrained vocabulary, or characters if it does not cover your text

lm: {}  # an n-gram model of the training text

featurize: {}  # the pretrained model's input features

encoder:
  start: facebook/wav2vec2-base-960h  # English. Any Hugging Face ID, directory or earlier Sonant model

pretrain:  # steps > 0 continues pretraining with data2vec on your audio; use a GPU
  steps: 0
  batch_s: 40
  optimizer: adamw
  learning_rate: 0.00005
  weight_decay: 0.01
  teacher_decay: [0.999, 0.999]
  mask_frames: 10  # 20 ms frames
  frozen_layers: auto

finetune:  # CTC, on the transcribed audio
  frozen_layers: auto  # GPU: trains all layers. CPU: trains the top layers and caches the frozen ones' output
  steps: auto  # scales with the hours of transcribed audio, and for a new alphabet
  batch_s: 16
  optimizer: adamw
  learning_rate: 0.0002
  warmup_share: 0.1
  weight_decay: 0.01
  phone_weight: 0
  validations: 4
  average_best: 3
  augment:
    speed: 0.1
    time_warp_s: 0
    noise_snr_db: null
    equalizer: 0
    contrast: 0
    frequency_masks: 2  # applied to the encoder's channels
    frequency_mask_share: 0.05
    time_masks_per_s: 0.2
    time_mask_s: 0.08

selftrain: {steps: 0, learning_rate: 0.0001}  # steps > 0 self-trains on untranscribed audio

tune: {margin: 0}  # beam search with the n-gram model, if it lowers dev WER at all

evaluate: {}

registry: {name: sonant}  # the model's name in MLflow

promote: {max_wer: null}  # promotion requires meeting these limits and outperforming the champion

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

compute:  # changes here invalidate no stage
  workers: 1  # more than one trains under Ray Train
  checkpoint_every_s: 300
