# The demo: half an hour of synthetic speech, and minutes of training on a laptop.
# Sonant's docs/params.md lists every key. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    - {path: "pipelines/sonant_pipelines/project/demo/train.jsonl"}
    - {path: "pipelines/sonant_pipelines/project/demo/dev.jsonl", split: "dev"}
    - {path: "pipelines/sonant_pipelines/project/demo/test.jsonl", split: "test"}
    - {path: "pipelines/sonant_pipelines/project/demo/untranscribed", use: "audio"}
    - {path: "pipelines/sonant_pipelines/project/demo/text.txt", use: "text"}

label:
  tokens: {kind: bpe, size: 300}  # the model's output units

lm: {}  # an n-gram model of the training text

featurize: {bins: 80}

encoder: {size: tiny}

pretrain:  # data2vec, on all training audio
  steps: 100  # 0 skips it
  batch_s: 20  # seconds of audio per step
  learning_rate: 0.003

finetune:  # CTC, on the transcribed audio
  steps: 800
  batch_s: 20
  learning_rate: 0.003
  validations: 8  # number of evaluations on dev

pseudo_label: {}  # the teacher and filters of self-training

selftrain: {steps: 0}  # above 0, self-trains on pseudo-labels of the untranscribed audio

tune: {trials: 8}  # decoding settings are tuned on dev

evaluate: {check_transcripts_h: 0.1}  # scores, and results/report.html

registry: {name: sonant}  # the model's name in MLflow

warm_start: {enabled: false}  # true: after a data change, continue from the champion

promote: {max_wer: null}  # highest WER that may become champion; null: 50, or 80 for translations

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

compute:  # changes here invalidate no stage
  workers: 1  # more than one trains under Ray Train
  checkpoint_every_s: 10
