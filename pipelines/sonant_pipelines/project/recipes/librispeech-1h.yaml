# One transcribed hour of LibriSpeech, 10.7 hours of audio and 0.44 M words of text, with no pretrained weights.
# The dev-clean speakers are split equally into dev and test.
# Sonant's docs/params.md lists every key. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    $sources

label:
  tokens: {kind: bpe, size: 64}  # nearly character-level: one hour is too little to learn longer subwords

lm: {order: 3}

featurize: {bins: 80}

encoder: {layers: 6, width: 160, heads: 2, attention_every: 3}

pretrain:  # masked prediction of k-means targets (HuBERT-style), on all training audio
  steps: 4000
  batch_s: 82  # seconds of audio per step
  crop_s: 5.12
  learning_rate: 0.004
  head_rate_scale: 2
  hold_share: 0.3
  weight_decay: 0.15
  mask_probability: 0.5
  mask_frames: 4
  regression_weight: 0  # disables the data2vec loss and its EMA teacher
  clusters: {weight: 1, classes: 256, unmasked_weight: 0.3}
  augment: {noise_snr_db: [10, 35], time_warp_s: 0, frequency_masks: 1, time_masks_per_s: 0.3}

finetune:  # CTC on tokens and phonemes. The text tasks and the decoder are off; see docs/results.md.
  steps: 2500
  batch_s: 40
  learning_rate: 0.004
  head_rate_scale: 4
  freeze_steps: 40
  validations: 5
  average_best: 2
  augment: {speed: 0.1, frequency_warp: 0.1, time_warp_s: 0, noise_snr_db: null, contrast: 0, time_masks_per_s: 1}

pseudo_label: {}  # the teacher and filters of self-training

selftrain:  # off: it helps greedy decoding here, but not beam search
  rounds: 2
  steps: 0  # 1600 in each round was tried
  batch_s: 60
  learning_rate: 0.003
  keep_share: 0.75  # fraction of pseudo-labelled words

tune: {beam: 512, trials: 20}  # tuned on dev; a weak model benefits from a wide beam

evaluate: {}  # scores, and results/report.html

registry: {name: sonant}  # the model's name in MLflow

warm_start: {enabled: false}  # true: after a data change, continue from the champion

promote: {max_wer: null}  # highest WER that may become champion; null: 50, or 80 for translations

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

compute:  # changes here invalidate no stage
  workers: 1  # more than one trains under Ray Train
