# Sonant's pipeline. `dvc repro` runs the stages that are stale; params.yaml holds their settings.
# Only `evaluate` depends on the test split. A split's label file has the digest of the vocabularies.
stages:
  scan:
    desc: Validates the params, and fingerprints the input files and stage code that DVC cannot track
    cmd: sonant stage scan
    always_changed: true
    outs:
      - artifacts/scan: {cache: false}

  align:
    desc: Aligns long recordings with their untimed transcripts
    cmd: sonant stage align
    params: [ingest]
    deps: [artifacts/scan/align.json]
    outs: [artifacts/alignments.jsonl]

  ingest:
    desc: Reads the sources, validates every entry, and holds out dev and test
    cmd: sonant stage ingest
    params: [ingest]
    deps: [artifacts/scan/ingest.json, artifacts/alignments.jsonl]
    outs: [artifacts/corpus]

  warm_start:
    desc: Pins the champion that training continues from, if enabled, and finds the data that it lacks
    cmd: sonant stage warm_start
    deps:
      - artifacts/scan/warm_start.json
      - artifacts/corpus/audio.parquet/train.parquet
      - artifacts/corpus/audio.parquet/dev.parquet
      - artifacts/corpus/text.parquet/train.parquet
      - artifacts/corpus/text.parquet/dev.parquet
    outs:
      # `persist` keeps this stage out of DVC's run cache, which would restore an earlier champion.
      - artifacts/warm_start: {persist: true}

  label:
    desc: Normalises the text, trains the tokenizer, and writes token and phoneme labels
    cmd: sonant stage label
    params: [label]
    deps:
      - artifacts/scan/label.json
      - artifacts/warm_start
      - artifacts/corpus/text.parquet
      - artifacts/corpus/plain_text.parquet
    outs: [artifacts/labels]

  lm:
    desc: Estimates an n-gram model from the training text
    cmd: sonant stage lm
    params: [label, lm]
    deps:
      - artifacts/scan/lm.json
      - artifacts/labels/labels.parquet/train.parquet
      - artifacts/labels/labels.parquet/dev.parquet
      - artifacts/labels/plain_text.parquet
    outs: [artifacts/lm]

  featurize:
    desc: Stores filterbanks or waveforms in memory-mapped shards
    cmd: sonant stage featurize
    params: [featurize]
    deps: [artifacts/scan/featurize.json, artifacts/corpus/audio.parquet]
    outs: [artifacts/features]

  pretrain:
    desc: Pretrains the encoder on all training audio, by masked prediction of data2vec or k-means targets
    cmd: sonant stage pretrain
    params: [seed, encoder, pretrain]
    deps: [artifacts/scan/pretrain.json, artifacts/warm_start, artifacts/features/train]
    outs: [artifacts/encoder, artifacts/snapshots, results/pretrain.csv]

  probe:
    desc: Scores the pretraining snapshots with a linear phoneme probe
    cmd: sonant stage probe
    deps:
      - artifacts/scan/probe.json
      - artifacts/snapshots
      - artifacts/features/train
      - artifacts/features/dev
      - artifacts/labels/labels.parquet/train.parquet
      - artifacts/labels/labels.parquet/dev.parquet
    outs: [results/probe.csv]

  finetune:
    desc: Trains with CTC on the transcribed audio, and selects checkpoints on dev
    cmd: sonant stage finetune
    params: [seed, finetune]
    deps:
      - artifacts/scan/finetune.json
      - artifacts/warm_start
      - artifacts/encoder
      - artifacts/features/train
      - artifacts/features/dev
      - artifacts/labels/labels.parquet/train.parquet
      - artifacts/labels/labels.parquet/dev.parquet
    outs: [artifacts/finetuned, results/finetune.csv, results/validation.csv]

  pseudo_label:
    desc: Labels the untranscribed audio with the best teacher, if self-training is enabled
    cmd: sonant stage pseudo_label
    params: [label, pseudo_label]
    deps:
      - artifacts/scan/pseudo_label.json
      - artifacts/finetuned
      - artifacts/lm
      - artifacts/corpus/audio.parquet/train.parquet
      - artifacts/corpus/audio.parquet/dev.parquet
      - artifacts/features/train
      - artifacts/features/dev
      - artifacts/labels/labels.parquet/train.parquet
      - artifacts/labels/labels.parquet/dev.parquet
    outs: [artifacts/pseudo_labels]

  selftrain:
    desc: Trains students on the pseudo-labels, and keeps the best model on dev
    cmd: sonant stage selftrain
    params: [seed, label, finetune, pseudo_label, selftrain]
    deps:
      - artifacts/scan/selftrain.json
      - artifacts/warm_start
      - artifacts/pseudo_labels
      - artifacts/encoder
      - artifacts/finetuned
      - artifacts/lm
      - artifacts/corpus/audio.parquet/train.parquet
      - artifacts/corpus/audio.parquet/dev.parquet
      - artifacts/features/train
      - artifacts/features/dev
      - artifacts/labels/labels.parquet/train.parquet
      - artifacts/labels/labels.parquet/dev.parquet
    outs: [artifacts/selftrained, results/selftrain.csv]

  tune:
    desc: Tunes the decoding settings on dev, and writes the final model directory
    cmd: sonant stage tune
    params: [tune]
    deps:
      - artifacts/scan/tune.json
      - artifacts/selftrained
      - artifacts/pseudo_labels
      - artifacts/lm
      - artifacts/features/dev
      - artifacts/labels/labels.parquet/dev.parquet
    outs: [artifacts/model, results/tuning.csv]

  evaluate:
    desc: Decodes and scores dev and test, and writes the report
    cmd: sonant stage evaluate
    params: [evaluate, registry]
    deps:
      - artifacts/scan/evaluate.json
      - artifacts/model
      - artifacts/finetuned
      - artifacts/lm
      - artifacts/pseudo_labels
      - artifacts/corpus
      - artifacts/features
      - artifacts/labels
      - results/pretrain.csv
      - results/probe.csv
      - results/finetune.csv
      - results/selftrain.csv
      - results/tuning.csv
    outs: [results/hypotheses.jsonl, results/durations.csv, results/suspects.jsonl, results/report.html]
    metrics: [results/metrics.json, results/speed.json]

  register:
    desc: Logs the run to MLflow, and registers its model as the challenger
    cmd: sonant stage register
    params: [seed, ingest, label, lm, featurize, encoder, pretrain, finetune, pseudo_label, selftrain, tune, evaluate, registry]
    deps: [artifacts/scan, artifacts/model, results/metrics.json]
    outs:
      # `persist` keeps this stage out of DVC's run cache, which cannot replay a change to the registry.
      - results/registered.json: {cache: false, persist: true}

plots:
  - Pretraining loss:
      x: step
      y: {results/pretrain.csv: loss}
  - Fine-tuning loss:
      x: step
      y: {results/finetune.csv: [token_loss, phone_loss]}
  - Dev error rates:
      x: step
      y: {results/validation.csv: [dev_wer, dev_cer]}
  - WER by duration:
      x: duration_s
      y: {results/durations.csv: [dev_wer, test_wer]}
