import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import checkpoints
import tiny
from sonant.dataset.batch import AudioBatch
from sonant.dataset.collation import pad_features
from sonant.errors import SonantError
from sonant.features.log_mel import compute_log_mel
from sonant.features.settings import FeatureSettings
from sonant.models.pretrained.loading import load_pretrained, match_feature_spec
from sonant.models.serialization import save_encoder
from sonant.models.settings import EncoderSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.objectives.pretrained_teacher import PretrainedTeacher, TeacherBatch
from sonant.objectives.teacher_student import MaskTokenStudent
from sonant.training.freezing import FrozenLayerCache
from sonant.utils.padding import instance_norm, make_non_pad_mask
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import fingerprint_pretrained

CPU = torch.device("cpu")
WAVEFORM = FeatureSettings(kind="waveform").spec
UTTERANCE = checkpoints.make_audio(100)[0].numpy()


@pytest.fixture
def teacher(tmp_path):
    save_encoder(tiny.make_encoder(width=48), tmp_path / "teacher")
    return str(tmp_path / "teacher")


@pytest.mark.parametrize(("stride", "frame_shift", "offset"), [(2, 4, 1), (8, 4, 6), (4, 5, 3), (8, 2, 0)])
def test_target_is_the_mean_of_the_teacher_over_each_student_frame(stride, frame_shift, offset):
    frames = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    count = (20 * stride - offset) // frame_shift
    upsampled = torch.from_numpy(frames).repeat_interleave(stride, 0)[offset:][: count * frame_shift]
    valid = make_non_pad_mask(torch.tensor([count, count + 9]), count + 9)
    expected = instance_norm(upsampled.unflatten(0, (count, -1)).mean(1)[None], valid[:1, :count])

    batch = TeacherBatch(None, AudioBatch.collate([frames, frames[:5]]), torch.tensor([offset, 0]), stride)
    actual = batch.align_targets(torch.full((2,), float(frame_shift)), valid)
    torch.testing.assert_close(actual[:1, :count], expected)
    assert actual.isfinite().all()  # also after the teacher's last frame


def test_targets_follow_the_crop_and_the_speed_perturbation(prepared, teacher):
    """With teacher frames that hold their own time, the targets are the times of the student's frames."""
    trainer = tiny.make_pretrainer(prepared, tiny.make_context(), teacher=teacher, augment={"speed": 0.5})
    dataset = trainer.loader.sampler.dataset
    times = np.arange(len(dataset.audio.get_features()[0]) // 4, dtype=np.float32)[:, None].repeat(48, 1)
    dataset.entries.save(dataset.keys[0], np.sin(times))
    batch, calls = dataset.load_batch(np.array([0]), np.array([42])), []
    trainer.objective._add_regression_loss = lambda *arguments: calls.append(arguments)
    torch.manual_seed(1)  # a speed of 1.26
    trainer.objective(batch.to(CPU))

    _, _, targets, _, valid = calls[0]
    count = int(valid.sum())
    assert abs(count - 150 // 4) > 2
    start = dataset.audio.get_crop_range(0, 42).start
    expected = np.sin((start + (np.arange(count) + 0.5) * 150 / (count + 0.4)) / 4 - 0.5)
    assert np.corrcoef(targets[0, :count, 0], expected)[0, 1] > 0.9


def test_targets_average_the_normalised_top_layers_of_the_reference(tmp_path):
    reference = checkpoints.write_checkpoint(tmp_path, normalize=False, num_hidden_layers=4)
    hidden = reference(torch.from_numpy(UTTERANCE).reshape(1, -1), output_hidden_states=True).hidden_states
    expected = sum((x[0] - x[0].mean(0)) / x[0].std(0, correction=0) for x in hidden[2:4]) / 2
    settings = PretrainSettings(teacher=str(tmp_path), target_layers=2)
    (actual,) = PretrainedTeacher(settings, WAVEFORM, tmp_path, CPU).cache.compute_outputs([UTTERANCE])
    np.testing.assert_allclose(actual, expected.detach(), atol=2e-3)


def test_whisper_teacher_has_the_cache_key_of_the_frozen_layers(tmp_path):
    checkpoints.write_whisper_encoder(tmp_path)
    frozen = FrozenLayerCache(load_pretrained(tmp_path, EncoderSettings(head="ctc"))[0], 3, tmp_path)
    teacher = PretrainedTeacher(PretrainSettings(teacher=str(tmp_path)), WAVEFORM, tmp_path, CPU)
    assert teacher.cache.entries.directory == frozen.entries.directory
    np.testing.assert_array_equal(*(x.compute_outputs([UTTERANCE])[0] for x in (teacher.cache, frozen)))


def test_masked_frames_keep_their_absolute_positions(tmp_path):
    checkpoints.write_whisper_encoder(tmp_path)
    backbone = load_pretrained(tmp_path, EncoderSettings(head="ctc"))[0].get_backbone()
    x, valid = backbone.pre_encode(*pad_features([UTTERANCE], CPU))
    hidden = MaskTokenStudent(backbone)(backbone, x, valid, valid)
    assert not hidden[0, 0].allclose(hidden[0, 1], atol=0.01)


def test_filterbank_encoder_gives_the_same_output_from_waveforms():
    encoder, (audio, lengths) = tiny.make_encoder().eval(), pad_features([UTTERANCE], CPU)
    expected = encoder(compute_log_mel(audio, lengths, WAVEFORM), lengths)
    torch.testing.assert_close(match_feature_spec(encoder, WAVEFORM, "name").eval()(audio, lengths), expected)


def test_damaged_target_is_reported_and_then_recomputed(prepared, teacher):
    context = tiny.make_context()
    trainer = tiny.make_pretrainer(prepared, context, teacher=teacher, steps=2)
    dataset = trainer.loader.sampler.dataset
    (dataset.entries.directory / f"{dataset.keys[0]}.npy").write_bytes(b"")
    with pytest.raises(SonantError, match="damaged"):
        tiny.load_first_examples(trainer, 1)
    assert tiny.load_first_examples(tiny.make_pretrainer(prepared, context, teacher=teacher), 1).micro_batches


def test_targets_that_exceed_the_disk_are_refused_before_any_is_computed(prepared, teacher, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.delattr(FrozenLayerCache, "compute_outputs")
    with pytest.raises(SonantError, match=r"pretrain\.teacher need .* GB"):
        tiny.make_pretrainer(prepared, tiny.make_context(), teacher=teacher)


def test_teacher_applies_in_a_recipe_without_regression():
    assert PretrainSettings(teacher="a/b", regression_weight=0, **tiny.CLUSTERS).regression_weight == 1


def test_scan_fingerprints_the_teacher_and_selects_its_features(tmp_path, teacher, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints.write_whisper_encoder(tmp_path / "hub")

    def fingerprint(name, **settings):
        return fingerprint_pretrained(Params(pretrain={"teacher": name, **settings}))

    before = fingerprint(teacher)
    assert before["featurize"]["features"]["kind"] == "fbank"
    assert fingerprint("hub")["featurize"]["features"]["kind"] == "waveform"
    assert fingerprint("hub", steps=0) == {}
    save_encoder(tiny.make_encoder(), tmp_path / "teacher")
    assert fingerprint(teacher)["pretrain"] != before["pretrain"]
    with pytest.raises(SonantError, match=r"set pretrain\.teacher to the copy"):
        fingerprint("artifacts/encoder")
