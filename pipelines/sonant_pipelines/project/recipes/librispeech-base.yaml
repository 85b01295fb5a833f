# A Base-size model on all 960 hours of LibriSpeech, for eight GPUs. It has NOT been run to the end, and its
# settings are untuned: they follow the published recipes of data2vec 2.0 and of joint speech-text training.
# To learn from more text, add it with --text. Sonant's docs/params.md lists every key.
seed: 0

ingest:
  sources:
    $sources

label:
  tokens: {kind: unigram, size: 500}

lm: {order: 4}

featurize: {bins: 80}

encoder: {size: base}

pretrain:  # data2vec 2.0
  steps: 400000
  batch_s: 480  # seconds of audio per step, summed over workers
  crop_s: 15
  optimizer: adamw
  learning_rate: 0.00075
  schedule: cosine
  warmup_share: 0.02
  weight_decay: 0.01
  mask: block
  mask_probability: 0.5
  mask_frames: 3
  masks: 8
  skip_masked: true
  teacher_decay: [0.999, 0.99999]
  teacher_ramp_share: 0.19
  snapshots: 8

finetune:
  steps: 150000
  batch_s: 1600
  accumulate: 2
  optimizer: adamw
  learning_rate: 0.0001
  head_rate_scale: 5
  schedule: tri_stage
  warmup_share: 0.1
  hold_share: 0.4
  final_scale: 0.05
  weight_decay: 0.01
  freeze_steps: 2000
  layer_drop: 0.05
  heads: {text_layers: 6, decoder: {layers: 6, width: 512}}
  phases:
    - tasks:
        speech_to_text: {}
        speech_to_phonemes: {weight: 0.3}
        transcript_from_phonemes: {weight: 0.5}
        cross_attention: {weight: 0.02}
        # text_from_phonemes: {weight: 0.5, share: 0.25}  # with a source of plain text

pseudo_label: {}  # the teacher and filters of self-training

selftrain: {steps: 0}  # all of the audio is transcribed

tune: {}  # decoding settings are tuned on dev

evaluate: {}  # scores, and results/report.html

registry: {name: sonant}  # the model's name in MLflow

warm_start: {enabled: false}  # true: after a data change, continue from the champion

promote: {max_wer: null}  # highest WER that may become champion; null: 50, or 80 for translations

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

compute:  # changes here invalidate no stage
  workers: 8  # one for each GPU
  checkpoint_every_s: 900
