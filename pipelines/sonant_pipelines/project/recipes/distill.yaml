# Distils a large recogniser into a small, fast one for your domain, from untranscribed audio.
# Sonant's docs/self-training.md explains it. After a change, `dvc repro` reruns what it affects.
seed: 0

ingest:
  sources:
    $sources
  dev_share: 0.1  # fraction of speakers, if no source is a dev set
  test_share: 0.1

label: {}  # the pretrained vocabulary, extended or replaced if it does not cover your text

lm: {}  # an n-gram model of the training text or, without any, of the pseudo-labels

featurize: {}  # the pretrained model's input features

# The student: any Hugging Face ID, directory or earlier Sonant model.
encoder: $encoder

pretrain: {steps: 0}

finetune:  # on the transcribed audio, if there is any; the students inherit these settings
  family_defaults: true  # the optimizer, learning rate, batch size and masks suit encoder.start, unless set here
  frozen_layers: auto  # GPU: trains all layers. CPU: trains the top layers and caches the frozen ones' output
  steps: auto  # scales with the hours of transcribed audio, and for a new alphabet
  phone_weight: 0

pseudo_label:  # labels the untranscribed audio
  teachers: $teachers  # the best on dev is used: finetuned, Hugging Face IDs, directories or models:/ URIs

selftrain:  # on the pseudo-labels and the transcripts; dev keeps the fine-tuned model if no round is better
  steps: auto  # scales with the hours of audio
  student: fresh
  keep_share: 1  # fraction of pseudo-labelled words

tune: {trials: 30}  # beam search with the n-gram model, if it lowers dev WER significantly

evaluate: {}  # general_test: {path: CORPUS} shows what the model forgot

registry: {name: sonant}  # the model's name in MLflow

promote: {max_wer: null}  # highest WER that may become champion; null: 50, or 80 for translations

schedule: {cron: "0 2 * * *"}  # nightly, while `sonant up` runs

warm_start: {enabled: false}  # true: after a data change, continue from the champion

compute:  # changes here invalidate no stage
  workers: 1  # more than one trains under Ray Train
  checkpoint_every_s: 300
