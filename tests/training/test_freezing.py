import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import checkpoints
from sonant.dataset.collation import pad_features
from sonant.inference import quantization
from sonant.models.pretrained.loading import load_hub_model, load_pretrained
from sonant.models.settings import EncoderSettings
from sonant.training.freezing import FrozenLayerCache, cache_frozen_layers, prune_caches
from sonant.utils.device import has_fast_int8

CPU = torch.device("cpu")
UTTERANCES = [np.random.default_rng(n).normal(0, 0.1, (n, 160)).astype(np.float16) for n in (31, 50, 1, 44)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    directory = tmp_path_factory.mktemp("start")
    checkpoints.write_checkpoint(directory, "wavlm-large", hidden_size=128, intermediate_size=128)
    return directory


@torch.no_grad()
def compute_log_probs(network):
    emissions = network(*pad_features(UTTERANCES, CPU))
    return torch.cat([x[:length] for x, length in zip(emissions.tokens, emissions.lengths, strict=True)])


@pytest.mark.parametrize("layer_count", [2, 3])
def test_cached_network_matches_full_network_without_recomputing(start, tmp_path, monkeypatch, layer_count):
    network = load_hub_model(start).network
    expected = compute_log_probs(network)
    with cache_frozen_layers(network, layer_count, tmp_path) as cache:
        cache.fill(UTTERANCES)
    monkeypatch.delattr(FrozenLayerCache, "compute_outputs")
    with cache_frozen_layers(network, layer_count, tmp_path):
        torch.testing.assert_close(compute_log_probs(network), expected, atol=1e-4, rtol=0)
    assert compute_log_probs(network).equal(expected)


@pytest.mark.skipif(not has_fast_int8(CPU), reason="needs int8 kernels")
def test_frozen_layers_run_in_inference_precision_and_keep_their_weights(start, tmp_path, monkeypatch):
    network, deployed = (load_hub_model(start).network for _ in range(2))
    full_precision = compute_log_probs(network)
    float32_directory = FrozenLayerCache(network.encoder, 3, tmp_path).entries.directory
    monkeypatch.setattr(quantization, "MIN_LOW_PRECISION_WIDTH", 1)
    quantization.convert_precision(deployed, "auto")
    with cache_frozen_layers(network, 3, tmp_path) as cache:
        actual = compute_log_probs(network)
    assert cache.entries.directory != float32_directory
    expected = compute_log_probs(deployed)
    assert (actual - expected).abs().mean() < (actual - full_precision).abs().mean()
    assert compute_log_probs(network).equal(full_precision)


def test_key_depends_only_on_frozen_weights_and_other_keys_are_pruned(start, tmp_path):
    encoder = load_pretrained(start)[0]
    first = FrozenLayerCache(encoder, 2, tmp_path)
    first.fill(UTTERANCES)
    encoder = load_pretrained(start, EncoderSettings(dropout=0.3))[0]
    encoder.blocks.layers[2].out.bias.data += 1
    assert not FrozenLayerCache(encoder, 2, tmp_path).select_missing(UTTERANCES)
    encoder.blocks.layers[1].out.bias.data += 1
    second = FrozenLayerCache(encoder, 2, tmp_path)
    assert len(second.select_missing(UTTERANCES)) == len(UTTERANCES)

    second.fill(UTTERANCES)
    (second.entries.directory / "killed.draft-0").touch()
    prune_caches(tmp_path, second)
    assert list(tmp_path.iterdir()) == [second.entries.directory]
    assert len(list(second.entries.directory.iterdir())) == len(UTTERANCES)


def test_concurrent_writers_and_truncated_entries_give_correct_outputs(start, tmp_path):
    caches = [FrozenLayerCache(load_pretrained(start)[0], 2, tmp_path) for _ in range(3)]
    expected = caches[0].compute_outputs(UTTERANCES)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda cache: cache.get_outputs(UTTERANCES), caches))
    for path, size in zip(sorted(tmp_path.glob("*/*")), [0, 20, 200], strict=False):
        path.write_bytes(path.read_bytes()[:size])
    for actual, reference in zip(caches[1].get_outputs(UTTERANCES), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-3)


@pytest.mark.parametrize("failure", ["low space", "write error"])
def test_full_disk_only_disables_caching(start, tmp_path, monkeypatch, capsys, failure):
    def fail_to_save(file, array):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    network = load_hub_model(start).network
    expected, usage = compute_log_probs(network), shutil.disk_usage(tmp_path)
    if failure == "low space":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    else:
        monkeypatch.setattr(np, "save", fail_to_save)
    with cache_frozen_layers(network, 2, tmp_path) as cache:
        cache.fill(UTTERANCES)
        torch.testing.assert_close(compute_log_probs(network), expected, atol=1e-4, rtol=0)
    assert not list(tmp_path.glob("*/*"))
    assert capsys.readouterr().err.count("Cannot write to") == 1
