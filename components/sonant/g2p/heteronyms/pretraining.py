"""Pretrains the context network on plain text, from NLTK's POS tags and BERT's input embeddings."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import (
    PAD_ID,
    TAGS,
    ContextNetwork,
    Vocabulary,
    get_suffix_token,
    normalize_token,
    tokenize,
)
from sonant.g2p.heteronyms.pos_resolver import tag_tokens
from sonant.g2p.heteronyms.text_encoder import TextEncoder
from sonant.utils.console import create_progress_bar
from sonant.utils.device import has_fast_bfloat16

EMBEDDING_MODEL = "google-bert/bert-base-uncased"
TOPIC_EMBEDDING_DIM = 80
POS_EMBEDDING_DIM = 48
POS_WINDOW = 6  # Context tokens on each side.
TOP_WORD_COUNT = 2000  # These add a learned embedding to the projected BERT embedding.
MIN_COUNT = 10
EPOCHS = 4
BATCH_SIZE = 2048

# No heteronym is an auxiliary, so their contexts are excluded.
_AUXILIARIES = (
    *("am", "is", "are", "was", "were", "be", "been", "being", "has", "have", "had"),
    *("do", "does", "did", "not", "'s", "'re", "'ve", "'m", "'d"),
)

_TAG_IDS = {name: TAGS.index(name) for name in TAGS} | {
    subtag: TAGS.index(name)
    for subtag, name in {"NNPS": "NNP", "JJR": "JJ", "JJS": "JJ", "RBR": "RB"}.items()
}


def pretrain_context_network(lines: Sequence[str], heteronyms: Collection[str]) -> ContextNetwork:
    sentences = [tokenize(line) for line in lines]
    counts = Counter(normalize_token(token) for tokens in sentences for token in tokens)
    vocabulary, embeddings = _build_embeddings(counts)
    # The tagger is least reliable on the heteronyms themselves.
    windows, tag_ids = _build_tag_examples(sentences, vocabulary, {*heteronyms, *_AUXILIARIES})
    if not len(tag_ids):
        raise SonantError("--text contains no nouns or verbs to train on")
    weights = _train_tag_predictor(embeddings[:, :256], windows, tag_ids).export_weights()
    frequencies = np.array([counts[word] for word in vocabulary], np.float32) / counts.total()
    is_word = np.array([word.isalpha() for word in vocabulary])
    weights["rarity"] = is_word / (1 + 1000 * frequencies)
    weights["meanings"] = _quantize_topic_embeddings(embeddings)
    weights["tag_shares"] = (np.bincount(tag_ids, minlength=len(TAGS)) + 1).astype(np.float32) / len(tag_ids)
    return ContextNetwork(vocabulary, weights)


def _build_embeddings(counts: Counter[str]) -> tuple[Vocabulary, torch.Tensor]:
    """Returns the vocabulary by decreasing frequency, and its BERT input embeddings in the PCA basis."""
    encoder = TextEncoder(EMBEDDING_MODEL)
    words = {word for word in encoder.tokenizer.get_vocab() if word.isascii() and word.isalpha()}
    words |= {word for word, count in counts.items() if count >= MIN_COUNT}
    entries: Counter[str] = Counter(dict.fromkeys(words, 0))
    for word, count in counts.items():
        entries[word if word in words else get_suffix_token(word)] += count
    kept = [word for word, count in entries.items() if word in words or count >= MIN_COUNT]
    names = ["[SEP]", "[UNK]", *sorted(kept, key=lambda word: (-entries[word], word))]
    table = encoder.model.get_input_embeddings().weight.detach().float().cpu()
    subword_ids = encoder.tokenizer(names, add_special_tokens=False)["input_ids"]
    embeddings = torch.stack([table[ids or [0]].mean(0) for ids in subword_ids])
    embeddings = nn.functional.normalize(embeddings - embeddings.mean(0))
    components = torch.linalg.eigh(embeddings.T @ embeddings).eigenvectors.flip(1)
    return Vocabulary({name: index for index, name in enumerate(names)}), embeddings @ components


def _quantize_topic_embeddings(embeddings: torch.Tensor) -> np.ndarray:
    leading = embeddings[:, :TOPIC_EMBEDDING_DIM]
    return (127 * nn.functional.normalize(leading / leading.std(0))).round().to(torch.int8).numpy()


def _build_tag_examples(
    sentences: Sequence[list[str]], vocabulary: Vocabulary, excluded_words: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the context window and tag of each open-class word, both with and without punctuation."""
    padding = [(PAD_ID, -1)] * POS_WINDOW
    punctuated, unpunctuated = list(padding), []
    with create_progress_bar() as bar:
        for index, tokens in enumerate(bar.track(sentences, description="Tagging")):
            pairs = [
                (vocabulary[token], -1 if token.lower() in excluded_words else _TAG_IDS.get(tag, -1))
                for token, tag in zip(tokens, tag_tokens(tokens), strict=True)
            ]
            punctuated += pairs + padding
            unpunctuated += [pair for pair, token in zip(pairs, tokens, strict=True) if token[-1].isalnum()]
            unpunctuated += padding * (index % 3 > 0)  # Transcripts may join sentences.
    ids, tag_ids = np.array(punctuated + unpunctuated + padding + padding, np.int32).T
    tag_ids = tag_ids[POS_WINDOW:-POS_WINDOW]
    windows = sliding_window_view(ids, 2 * POS_WINDOW + 1)[tag_ids >= 0]
    return np.delete(windows, POS_WINDOW, axis=1), tag_ids[tag_ids >= 0]


class _TagPredictor(nn.Module):
    def __init__(self, embeddings: torch.Tensor) -> None:
        super().__init__()
        self.pretrained = embeddings / embeddings.std()
        self.projection = nn.Sequential(
            nn.Linear(embeddings.shape[1], 192), nn.ReLU(), nn.Linear(192, POS_EMBEDDING_DIM)
        )
        self.embedding = nn.Embedding(TOP_WORD_COUNT + 1, POS_EMBEDDING_DIM, padding_idx=TOP_WORD_COUNT)
        nn.init.zeros_(self.embedding.weight)
        self.hidden1 = nn.Linear(2 * POS_WINDOW * POS_EMBEDDING_DIM, 320)
        self.hidden2 = nn.Linear(320, 96)
        self.output = nn.Linear(96, len(TAGS))

    def embed_tokens(self, ids: torch.Tensor) -> torch.Tensor:
        return self.projection(self.pretrained[ids]) + self.embedding(ids.clamp(max=TOP_WORD_COUNT))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        ids, inverse = windows.unique(return_inverse=True)
        ids = nn.functional.pad(ids, (0, -len(ids) % 256))  # Limits CPU kernel recompilations.
        embedded = nn.functional.embedding(inverse, self.embed_tokens(ids)).flatten(1)
        return self.output(self.hidden2(self.hidden1(embedded).relu()).relu())

    @torch.no_grad()
    def export_weights(self) -> dict[str, np.ndarray]:
        """Quantizes the embedding table to int8 and folds its scale into the first layer."""
        table = self.embed_tokens(torch.arange(len(self.pretrained)))
        scale = table.abs().max() / 127
        weights = {"grammar": (table / scale).round().to(torch.int8)}
        for name, layer in {"first": self.hidden1, "second": self.hidden2, "tags": self.output}.items():
            weights |= {name: layer.weight.T * (scale if name == "first" else 1), f"{name}_bias": layer.bias}
        return {name: value.detach().contiguous().numpy() for name, value in weights.items()}


def _train_tag_predictor(embeddings: torch.Tensor, windows: np.ndarray, tag_ids: np.ndarray) -> _TagPredictor:
    torch.manual_seed(0)
    network = _TagPredictor(embeddings)
    steps = max(len(tag_ids) * EPOCHS // BATCH_SIZE, 100)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-3, steps, pct_start=0.05, anneal_strategy="linear"
    )
    inputs, targets = torch.from_numpy(windows), torch.from_numpy(tag_ids).long()
    with create_progress_bar() as bar:
        for _ in bar.track(range(steps), description="Training the POS predictor"):
            batch = torch.randint(len(tag_ids), (BATCH_SIZE,))
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, has_fast_bfloat16(inputs.device)):
                loss = nn.functional.cross_entropy(network(inputs[batch]), targets[batch])
            loss.backward()
            optimizer.step()
            scheduler.step()
    return network
