"""Dev WER and speed of each decoding method, compared with flashlight-text on the same n-gram LM.

    python benchmarks/decoding.py PROJECT [--beams 16 64 256] [--every 2]

PROJECT must have completed `tune`. RTFx covers decoding only, in audio seconds per CPU second.
flashlight-text is timed if installed, with the same priors and the best weights of a small grid.
"""

import argparse
import contextlib
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.strategy import DecodingStrategy
from sonant.features.store import FeatureStore
from sonant.inference.backend import UtteranceEmissions
from sonant.inference.torch_backend import compute_emissions
from sonant.models.serialization import load_model
from sonant.scoring.error_rates import build_error_table, compute_pooled_rates
from sonant_pipelines.project import layout
from sonant_pipelines.stages.lm import ARPA_PATH

DecodeFunction = Callable[[UtteranceEmissions], str]
FLASHLIGHT_WEIGHTS = [(weight, bonus) for weight in (1.4, 1.9) for bonus in (-1.0, 0.0, 1.0)]


def make_sonant_decoder(strategy: DecodingStrategy) -> DecodeFunction:
    return lambda emissions: strategy(emissions.tokens, emissions.hidden, emissions.phones).text


def make_flashlight_factory(strategy: DecodingStrategy) -> Callable[[int, float, float], DecodeFunction]:
    from flashlight.lib.text import decoder as flashlight
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    tokens, words = strategy.tokens, strategy.lm.word_lm.words
    lm, trie = KenLM(str(ARPA_PATH), Dictionary(words)), flashlight.Trie(len(tokens), tokens.blank_id)
    for word_id, word in list(enumerate(words))[3:]:
        trie.insert(tokens.encode(word), word_id, lm.score(lm.start(False), word_id)[1])
    trie.smear(flashlight.SmearingMode.MAX)
    priors = strategy.settings.prior_weight * np.array(strategy.settings.priors, "float32")

    def make_decoder(beam: int, weight: float, bonus: float) -> DecodeFunction:
        options = flashlight.LexiconDecoderOptions(
            beam, 32, 14, weight, bonus, -np.inf, 0, True, flashlight.CriterionType.CTC
        )
        decoder = flashlight.LexiconDecoder(options, trie, lm, tokens.blank_id, tokens.blank_id, 2, [], False)

        def decode(emissions: UtteranceEmissions) -> str:
            scores = np.ascontiguousarray(emissions.tokens - priors)
            results = decoder.decode(scores.ctypes.data, *scores.shape)
            best = max(results, key=lambda result: result.score)
            return " ".join(words[word_id] for word_id in best.words if word_id >= 0)

        return decode

    return make_decoder


def main(beams: list[int], every: int) -> None:
    model = load_model(layout.MODEL)
    dev = LabeledDataset.load(FeatureStore(layout.FEATURES), layout.LABELS, "dev").select_subset(
        slice(None, None, every)
    )
    utterances = [emissions for _, emissions in compute_emissions(model.network, dev.get_features())]

    def measure_decoder(name: str, decode: DecodeFunction) -> float:
        decode(utterances[0])
        started = time.process_time()
        texts = [decode(emissions) for emissions in utterances]
        rtfx = dev.table["frames"].sum() / FRAMES_PER_S / (time.process_time() - started)
        wer = compute_pooled_rates(build_error_table(dev.table["text"], texts))["wer"]
        print(f"{name:<52} {wer:5.1f}% WER {rtfx:8,.0f} RTFx", flush=True)
        return wer

    strategy = DecodingStrategy.from_model(model, layout.MODEL, method="beam")
    measure_decoder("greedy", make_sonant_decoder(strategy.with_settings(method="greedy")))
    for beam in beams:
        measure_decoder(f"beam {beam}", make_sonant_decoder(strategy.with_settings(beam=beam)))
        measure_decoder(
            f"beam {beam}, no phoneme score",
            make_sonant_decoder(strategy.with_settings(beam=beam, phone_weight=0)),
        )
    if strategy.decoder and not strategy.targets:
        for method in "rescore", "attention":
            measure_decoder(method, make_sonant_decoder(strategy.with_settings(method=method)))
    if importlib.util.find_spec("flashlight"):
        make_decoder = make_flashlight_factory(strategy)
        wers = {
            w: measure_decoder(f"flashlight, beam 64, weights {w}", make_decoder(64, *w))
            for w in FLASHLIGHT_WEIGHTS
        }
        measure_decoder(
            f"flashlight, beam {4 * max(beams)}",
            make_decoder(4 * max(beams), *min(wers, key=wers.__getitem__)),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--beams", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--every", type=int, default=2, help="take every nth utterance")
    arguments = parser.parse_args()
    with contextlib.chdir(arguments.project):
        main(arguments.beams, arguments.every)
