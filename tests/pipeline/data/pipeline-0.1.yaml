# Sonant's pipeline. `dvc repro` runs the stages that are stale; params.yaml holds their settings.
stages:
  scan:
    desc: Checks the params, and fingerprints what DVC cannot see - the sources' files and each stage's code
    cmd: sonant stage scan
    always_changed: true
    outs:
      - artifacts/scan: {cache: false}

  ingest:
    desc: Reads the sources, checks every row, and holds out dev and test
    cmd: sonant stage ingest
    params: [ingest]
    deps: [artifacts/scan/ingest.json]
    outs: [artifacts/corpus]

  label:
    desc: Normalises the text, trains the tokenizer, and writes token and phoneme labels
    cmd: sonant stage label
    params: [label]
    deps: [artifacts/scan/label.json, artifacts/corpus/text.parquet]
    outs: [artifacts/labels]

  featurize:
    desc: Stores filterbanks in memory-mapped shards
    cmd: sonant stage featurize
    params: [featurize]
    deps: [artifacts/scan/featurize.json, artifacts/corpus/audio.parquet]
    outs: [artifacts/features]

  pretrain:
    desc: Trains the encoder with data2vec on all training audio
    cmd: sonant stage pretrain
    params: [seed, encoder, pretrain]
    deps: [artifacts/scan/pretrain.json, artifacts/features]
    outs: [artifacts/encoder, results/pretrain.csv]

  finetune:
    desc: Trains with CTC on the transcribed audio, and picks weights on dev
    cmd: sonant stage finetune
    params: [seed, finetune]
    deps: [artifacts/scan/finetune.json, artifacts/encoder, artifacts/features, artifacts/labels]
    outs: [artifacts/model, results/finetune.csv, results/validation.csv]

  evaluate:
    desc: Decodes and scores dev and test
    cmd: sonant stage evaluate
    deps: [artifacts/scan/evaluate.json, artifacts/model, artifacts/features, artifacts/labels]
    outs: [results/hypotheses.jsonl, results/durations.csv]
    metrics: [results/metrics.json]

  register:
    desc: Records the whole run in MLflow, and makes its model the registry's challenger
    cmd: sonant stage register
    params: [seed, ingest, label, featurize, encoder, pretrain, finetune, registry]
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
