# A first model on your own corpus, from scratch, on a CPU.
# Sonant's docs/params.md lists every key. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    $sources
  dev_share: 0.1  # fraction of speakers, if no source is a dev set
  test_share: 0.1

label:
  tokens: {kind: bpe, size: 300}  # the model's output units

lm: {}  # an n-gram model of the training text

featurize: {bins: 80}

encoder: {size: tiny}

pretrain:  # masked prediction of k-means targets (HuBERT-style), on all training audio
  steps: $pretrain_steps  # auto scales with the hours of audio; use 0 for a fully transcribed corpus
  batch_s: 82  # seconds of audio per step
  gpu_batch_s: 320  # per GPU; the learning rate and automatic steps follow
  crop_s: 5.12
  learning_rate: 0.004
  mask_probability: 0.5
  mask_frames: 4
  regression_weight: 0  # disables the data2vec loss and its EMA teacher
  clusters: {weight: 1, unmasked_weight: 0.3}
  augment: {noise_snr_db: [10, 35], time_warp_s: 0, frequency_masks: 1, time_masks_per_s: 0.3}

finetune:  # CTC, on the transcribed audio
  steps: auto  # scales with the hours of transcribed audio
  batch_s: 20
  gpu_batch_s: 80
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
