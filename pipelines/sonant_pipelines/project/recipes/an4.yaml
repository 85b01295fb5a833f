# AN4 from scratch, with no external audio or weights. Its settings were chosen on held-out training speakers.
# Sonant's docs/params.md lists every key. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    $sources
  dev_share: 0.15  # fraction of training speakers; the test set is AN4's own

label:
  tokens: {kind: bpe, size: 400}  # enough for each of AN4's words to be one token

lm: {}  # an n-gram model of the training text

featurize: {bins: 80}

encoder: {size: tiny, normalize: loudness}  # gain normalisation only, no per-utterance CMVN

pretrain:  # data2vec did not help here, where all the audio is transcribed
  steps: 0

finetune:  # CTC, on the transcribed audio
  steps: 7000
  batch_s: 20  # seconds of audio per step
  learning_rate: 0.003
  consistency_weight: 0.2  # CR-CTC, which reduces overfitting on little data

pseudo_label: {}  # the teacher and filters of self-training

selftrain: {steps: 0}  # above 0, self-trains on pseudo-labels of the untranscribed audio

tune: {}  # decoding settings are tuned on dev

evaluate: {}  # scores, and results/report.html

registry: {name: sonant}  # the model's name in MLflow

warm_start: {enabled: false}  # true: after a data change, continue from the champion

promote: {max_wer: null}  # highest WER that may become champion; null: 50, or 80 for translations

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

compute:  # changes here invalidate no stage
  workers: 1  # more than one trains under Ray Train
