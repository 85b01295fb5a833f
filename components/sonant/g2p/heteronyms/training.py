"""Trains a heteronym model's heads on labelled sentences, and optionally on pseudo-labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonant.g2p.heteronyms.contextual_resolver import ContextualResolver, pool_layers
from sonant.g2p.heteronyms.dataset import Example
from sonant.g2p.heteronyms.features import ContextNetwork, Occurrence
from sonant.g2p.heteronyms.linear_head import LinearHead
from sonant.g2p.heteronyms.logistic_regression import PriorStd, TrainingBatch, fit_head
from sonant.g2p.heteronyms.model import EncoderHead, HeteronymModel, load_encoder_head, load_model
from sonant.g2p.heteronyms.pronunciations import PronunciationTable
from sonant.g2p.heteronyms.text_encoder import CachingTextEncoder, TextEncoder
from sonant.utils.text_files import read_lines

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
# One value per feature block: hidden layer, tags, topic, previous word, next word, case flags.
SPECIFIC_PRIOR_STD = (0.08, 0.15, 0.3, 0.12, 0.12, 0.4)
SHARED_PRIOR_STD = (0.1, 0.1, 0.02, 0.05, 0.05, 0.3)
CONTEXTUAL_PRIOR_STD = PriorStd(specific=0.2, shared=0.1, bias=1.5)
CONFIDENT_MARGIN = 4  # Log odds of the best pronunciation over the second best.
MAX_PSEUDO_LABELS_PER_WORD = 150


class TrainingConfig(NamedTuple):
    model_directory: Path  # The model to initialise from.
    from_scratch: bool = False  # Keep only its context network.
    contextual: bool = False  # Train the encoder's head too.
    encoder: str | None = None
    text: Sequence[Path] = ()  # Plain text to pretrain a new context network on.
    unlabelled: Sequence[Path] = ()  # Plain text that the contextual resolver pseudo-labels.
    cache_path: Path | None = None


def train_model(
    examples: Sequence[Example], table: PronunciationTable, config: TrainingConfig
) -> tuple[HeteronymModel, EncoderHead | None]:
    text, unlabelled = _read_text_lines(config.text), _read_text_lines(config.unlabelled)
    base, keeps_heads = load_model(config.model_directory), not (config.from_scratch or text)
    network = _pretrain_network(text, table) if text else base.network
    head = base.head if keeps_heads else None
    contextual = load_encoder_head(config.model_directory, base.pronunciations) if keeps_heads else None
    model = _train_builtin(examples, table, network, head)
    if not (config.contextual or config.encoder or unlabelled):
        return model, contextual

    name = config.encoder or (contextual.encoder if contextual else DEFAULT_ENCODER)
    encoder = CachingTextEncoder(name, config.cache_path)
    base_head = contextual.head if contextual and contextual.encoder == encoder.name else None
    contextual = _train_contextual(examples, table, encoder, base_head)
    if uncertain := _select_uncertain(unlabelled, model):
        predicted = ContextualResolver(model, encoder, contextual.head).predict(uncertain)
        pseudo_labeled = [
            Example(item, entry.label) for item, entry in zip(uncertain, predicted, strict=True)
        ]
        model = _train_builtin([*examples, *pseudo_labeled], table, network, head)
    return model, contextual


def _select_uncertain(lines: Iterable[str], model: HeteronymModel) -> list[Occurrence]:
    """Margin sampling: returns the heteronyms in `lines` on which `model` has low confidence."""
    by_word = defaultdict(list)
    for line in lines:
        for match in re.finditer(r"\w+", line):
            if len(model.pronunciations.by_word.get(word := match[0].lower(), ())) > 1:
                by_word[word].append(Occurrence.from_span(line, *match.span()))
    selected = []
    for word, occurrences in by_word.items():
        candidates = np.tile(model.pronunciations.by_word[word], (len(occurrences), 1))
        scores = np.sort(model.compute_scores(candidates, model.network.extract_features(occurrences)))
        uncertain = np.flatnonzero(scores[:, -1] - scores[:, -2] < CONFIDENT_MARGIN)
        selected += [occurrences[index] for index in uncertain[:MAX_PSEUDO_LABELS_PER_WORD]]
    return selected


def _read_text_lines(paths: Sequence[Path]) -> list[str]:
    return [line for path in paths for _, line in read_lines(path, strict=True)]


def _pretrain_network(lines: Sequence[str], table: PronunciationTable) -> ContextNetwork:
    from sonant.g2p.heteronyms.pretraining import pretrain_context_network  # Lazy: imports NLTK.

    return pretrain_context_network(lines, table.by_word)


def _train_builtin(
    examples: Sequence[Example],
    table: PronunciationTable,
    network: ContextNetwork,
    base_head: LinearHead | None,
) -> HeteronymModel:
    """Uses each example twice: as written, and in transcript style."""
    examples = _sort_by_word([*examples, *(example.to_transcript_style() for example in examples)])
    context = network.extract_features([example.occurrence for example in examples])
    specific, shared = np.repeat([SPECIFIC_PRIOR_STD, SHARED_PRIOR_STD], context.block_dims, axis=1)
    prior_std = PriorStd(specific, shared, bias=1.5, neighbour=1.3, bag_of_words=0.6)
    head, prior_std = _get_prior(base_head, context.features, table, prior_std)
    model = HeteronymModel(table, network, head)
    candidates, targets = _build_targets(examples, table)
    batch = TrainingBatch(
        candidates, targets, model.compute_log_priors(candidates, context), context.features, context.tokens
    )
    return replace(model, head=fit_head(head, batch, table.tag_matrix, prior_std))


def _train_contextual(
    examples: Sequence[Example], table: PronunciationTable, encoder: TextEncoder, base_head: LinearHead | None
) -> EncoderHead:
    examples = _sort_by_word(examples)
    features = pool_layers(encoder.encode([example.occurrence for example in examples]))
    head, prior_std = _get_prior(base_head, features, table, CONTEXTUAL_PRIOR_STD)
    candidates, targets = _build_targets(examples, table)
    batch = TrainingBatch(candidates, targets, np.zeros(candidates.shape), features)
    return EncoderHead(encoder.name, fit_head(head, batch, table.tag_matrix, prior_std))


def _get_prior(
    base_head: LinearHead | None, features: np.ndarray, table: PronunciationTable, prior_std: PriorStd
) -> tuple[LinearHead, PriorStd]:
    """Fine-tuning freezes the shared weights, so only the words with new examples change."""
    if base_head is None:
        return LinearHead.create_zeros(features, len(table)), prior_std
    return base_head.resize(len(table)), prior_std._replace(shared=0)


def _sort_by_word(examples: Sequence[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: example.occurrence.word)


def _build_targets(examples: Sequence[Example], table: PronunciationTable) -> tuple[np.ndarray, np.ndarray]:
    candidates = table.get_candidates([example.occurrence.word for example in examples])
    ids = np.array([table.ids[example.label] for example in examples])
    return candidates, (candidates == ids[:, None]).argmax(axis=1)
