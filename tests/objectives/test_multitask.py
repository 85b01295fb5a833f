import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import tiny
from sonant.decoding.greedy import decode_greedy
from sonant.errors import SonantError
from sonant.models.settings import HeadSettings
from sonant.objectives.finetune_settings import FinetuneSettings, TextSettings
from sonant.objectives.losses import compute_cross_attention_loss
from sonant.objectives.phases import Phase, get_active_tasks
from sonant.objectives.phoneme_upsampling import upsample_phonemes
from sonant.utils.padding import make_non_pad_mask

SPEECH = {"speech_to_text": {}}
NO_TEXT_NOISE = TextSettings(masked_share=0, replaced_share=0)


def test_phase_lengths_and_task_fractions_determine_schedule():
    tasks = {"speech_to_text": {"share": 0.75}, "speech_to_phonemes": {"share": 0.25, "weight": 2}}
    tasks |= {"masked_speech": {"share": 0.5}, "distillation": {"weight": 0}}
    phases = Phase(tasks={"text_from_phonemes": {}}), Phase(length=4, tasks=tasks)
    active = [get_active_tasks(phases, step, 80) for step in range(1, 81)]

    assert active[:16] == [{"text_from_phonemes": 1}] * 16
    assert [sum(step.get(name, 0) for step in active[16:]) for name in tasks] == [48, 2 * 16, 32, 0]


@given(st.floats(0.01, 0.98), st.floats(0.01, 0.99), st.integers(1, 10**6))
def test_fractions_summing_to_one_cover_every_step(speech, split, step):
    fractions = speech, (1 - speech) * split, (1 - speech) * (1 - split)
    names = "speech_to_text", "text_from_phonemes", "masked_speech"
    tasks = {name: {"share": fraction} for name, fraction in zip(names, fractions, strict=True)}
    assert Phase(tasks=tasks).get_active_tasks(step)


@pytest.mark.parametrize(
    ("tasks", "overrides", "message"),
    [
        ({"speech_to_text": {"share": 0.5}, "speech_to_phonemes": {"share": 0.5}}, {}, "cover only 50%"),
        ({"speech_to_phonemes": {}}, {}, "no phase has speech_to_text"),
        (SPEECH | {"text_from_phonemes": {}}, {}, "needs heads.text_layers"),
        (SPEECH | {"speech_to_codes": {}}, {}, "needs heads.decoder.layers"),
        (SPEECH | {"masked_speech": {}}, {}, "needs the teacher task speech_to_phonemes"),
        (SPEECH, {"heads": {"text_layers": 1, "bypass": False}}, "bypass=false needs"),
        (SPEECH, {"phone_weight": 0.5}, "not in phone_weight"),
    ],
)
def test_invalid_task_settings_are_rejected(tasks, overrides, message):
    with pytest.raises(ValidationError, match=message):
        FinetuneSettings(phases=[{"tasks": tasks}], **overrides)


def test_text_task_without_text_is_rejected(prepared):
    with pytest.raises(SonantError, match="needs a plain text source"):
        tiny.make_finetuner(prepared, tiny.make_context(), **tiny.ALL_TASKS)


def test_every_task_loss_decreases(enriched):
    history = tiny.make_finetuner(
        enriched, tiny.make_context(), steps=40, learning_rate=0.01, **tiny.ALL_TASKS
    ).fit()
    for name in "token", "phone", "decoder", "transcript", "text", "code", "distillation":
        losses = [metrics[f"{name}_loss"] for metrics in history]
        assert np.mean(losses[-5:]) < 0.97 * np.mean(losses[:3]), name


@pytest.mark.parametrize(
    ("task", "trained", "untrained"),
    [
        ("masked_speech", "encoder.blocks.layers.0", "phone_head"),
        ("speech_to_codes", "decoder.layers", "decoder.head"),
        ("text_from_phonemes", "encoder.blocks.layers.1", "encoder.blocks.layers.0"),
        ("transcript_from_phonemes", "phone_embedding", "encoder.front_end"),
        ("cross_attention", "encoder.front_end", "token_head"),
        ("distillation", "decoder.head", "token_head"),
        ("speech_to_phonemes", "phone_head", "encoder.blocks.layers.1"),
    ],
)
def test_task_gradient_reaches_only_its_modules(enriched, task, trained, untrained):
    phases = [{"tasks": {task: {}}}, *tiny.ALL_TASKS["phases"]]
    trainer = tiny.make_finetuner(
        enriched, tiny.make_context(), steps=2, heads=tiny.JOINT_HEADS, phases=phases
    )
    sums = trainer.compute_gradient(next(trainer.loader.iter_steps(0, 2)))

    def get_gradient_norm(name):
        return tiny.flatten_gradients(trainer.objective.network.get_submodule(name)).norm()

    assert get_gradient_norm(trained) > 0 == get_gradient_norm(untrained)
    assert (sums[:, 1] > 0).sum() == 2  # the total loss and this task's loss


def test_text_phase_does_not_update_lower_layers(enriched):
    phases = [{"tasks": SPEECH}, {"length": 3, "tasks": {"text_from_phonemes": {}}}]
    trainer = tiny.make_finetuner(
        enriched, tiny.make_context(), steps=8, heads={"text_layers": 1}, phases=phases
    )
    snapshots, (lower, upper) = [], trainer.objective.encoder.blocks.layers
    trainer.objective.register_forward_pre_hook(
        lambda *_: snapshots.append((tiny.flatten_parameters(lower), tiny.flatten_parameters(upper)))
    )
    trainer.fit()

    assert [lower.equal(snapshots[2][0]) for lower, _ in snapshots] == [False] * 2 + [True] * 6
    assert not snapshots[-1][1].equal(snapshots[2][1])


def test_disabled_tasks_create_no_datasets_or_modules(enriched):
    trainer = tiny.make_finetuner(enriched, tiny.make_context())
    objective = trainer.objective
    assert list(trainer.loader.sampler.datasets) == ["paired"]
    assert {name for name, _ in objective.network.named_children()} == {"encoder", "token_head", "phone_head"}


def test_upsampled_phonemes_collapse_to_label_and_match_speech_rate(enriched):
    phones, labels = tiny.make_model(enriched).phones, [np.arange(2, 30)] * 40 + [np.array([5])]
    ids, valid = upsample_phonemes(labels, phones, 4, NO_TEXT_NOISE, np.random.default_rng(0))
    for x, mask, label in zip(ids, valid, labels, strict=True):
        collapsed = x[mask].unique_consecutive()
        assert collapsed[collapsed != phones.blank_id].tolist() == label.tolist()
    assert valid[:40].sum() * 0.04 / (40 * 28) == pytest.approx(0.09, abs=0.005)

    noisy, _ = upsample_phonemes(labels, phones, 4, TextSettings(masked_share=0.3), np.random.default_rng(0))
    assert (noisy == len(phones)).sum() / (noisy != phones.blank_id).sum() == pytest.approx(0.3, abs=0.05)


def test_text_task_learns_phoneme_to_text_mapping(enriched):
    phases = [{"length": 99, "tasks": {"text_from_phonemes": {}}}, {"tasks": SPEECH}]
    settings = {"heads": {"text_layers": 1}, "phases": phases, "text": NO_TEXT_NOISE, "validations": 1}
    trainer = tiny.make_finetuner(
        enriched, tiny.make_context(), 0, steps=250, batch_s=40, learning_rate=0.02, **settings
    )
    trainer.fit()
    (network, tokens, phones, _), text = trainer.objective.model, trainer.loader.sampler.datasets["text"]
    ids, valid = upsample_phonemes(list(text.phones), phones, 4, NO_TEXT_NOISE, np.random.default_rng(0))
    log_probs = network.compute_token_log_probs(network.eval().encode_phonemes(ids, valid)).detach()
    hypotheses = [decode_greedy(x[mask], tokens, 4).text for x, mask in zip(log_probs, valid, strict=True)]
    references = map(tokens.decode, text.tokens)

    assert np.mean([hyp == ref for hyp, ref in zip(hypotheses, references, strict=True)]) > 0.6


@pytest.mark.parametrize("bypass", [True, False])
def test_speech_and_phoneme_branches_match_only_without_bypass(enriched, bypass):
    network = tiny.make_model(enriched, heads=HeadSettings(text_layers=1, bypass=bypass)).network.eval()
    network.phone_head.weight.data *= 1e5  # one-hot phoneme posteriors
    emissions = network(torch.randn(1, 80, 80), torch.tensor([80]))
    text_hidden = network.encode_phonemes(emissions.phones.argmax(2), torch.ones(1, 20, dtype=torch.bool))
    assert torch.allclose(emissions.hidden, text_hidden, atol=1e-4) != bypass


def test_cross_attention_loss_ignores_padding_and_is_zero_for_equal_inputs():
    torch.manual_seed(0)
    speech, text = torch.randn(1, 9, 8), torch.randn(1, 7, 8)
    speech_valid = make_non_pad_mask(torch.tensor([6]), 9)
    text_valid = make_non_pad_mask(torch.tensor([4]), 7)
    padded = compute_cross_attention_loss(speech, speech_valid, text, text_valid)
    unpadded = compute_cross_attention_loss(
        speech[:, :6], speech_valid[:, :6], text[:, :4], text_valid[:, :4]
    )

    assert float(padded) == pytest.approx(float(unpadded), rel=1e-5)
    assert compute_cross_attention_loss(speech, speech_valid, speech, speech_valid) == 0 < padded
