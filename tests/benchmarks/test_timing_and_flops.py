import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import tiny


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


def test_speedup_is_per_round_and_relative_to_fastest_baseline(import_benchmark, capsys):
    sonant, slow, fast = ([99, *times] for times in ([1, 2, 4], [9, 9, 9], [3, 4, 6]))
    baselines = {"slow": iter(slow).__next__, "fast": iter(fast).__next__}
    compare_timings = import_benchmark("timing").compare_timings
    assert compare_timings("Job", {"sonant": iter(sonant).__next__}, baselines, rounds=3) == "fast"
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "sonant 2.00 (1.00 to 4.00) 2.00 (1.50 to 3.00)",
        "slow 9.00 (9.00 to 9.00) 4.50 (2.25 to 9.00)",
        "fast 4.00 (3.00 to 6.00) 2.00 (1.50 to 3.00)",
    ]


def test_failed_process_aborts_with_its_stderr(import_benchmark):
    with pytest.raises(SystemExit, match="no such model"):
        import_benchmark("timing").run_process(sys.executable, "-c", "raise SystemExit('no such model')")


@pytest.mark.parametrize("kind", ["depthwise", "attention"])
def test_backward_flops_are_twice_forward_flops(import_benchmark, kind):
    x, depthwise = torch.ones(1, 8, 5, 4, requires_grad=True), torch.nn.Conv2d(8, 8, 1, groups=8)
    layer, forward_flops = {
        "depthwise": (depthwise, 2 * x.numel()),
        "attention": (lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), 4 * 5 * x.numel()),
    }[kind]
    assert import_benchmark("jobs").count_flops(lambda: layer(x).sum().backward()) == 3 * forward_flops


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * torch.tensor(2.0)).where(x > 0, 0).sum(), 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0),
        (lambda x: torch.ones(3).to(x.device), 1),
        (lambda x: torch.tensor([1, 2], device=x.device), 1),
        (lambda x: int(x.max()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
    ],
)
def test_host_synchronizations_are_counted(import_benchmark, function, expected):
    x = torch.ones(3, device="meta")
    with import_benchmark("host_syncs").count_syncs() as counter:
        function(x)
    assert counter.syncs.total() == expected


def test_training_steps_do_not_synchronize(import_benchmark, enriched):
    host_syncs = import_benchmark("host_syncs")
    with host_syncs.treat_meta_as_accelerator():
        context = replace(tiny.make_context(), device=host_syncs.META)
        trainers = [
            tiny.make_finetuner(enriched, context, steps=1000, **tiny.ALL_TASKS),
            tiny.make_pretrainer(
                enriched, context, steps=1000, augment={}, **tiny.DATA2VEC_2, **tiny.CLUSTERS
            ),
        ]
        for trainer in trainers:
            step_data = next(trainer.loader.iter_steps(0, 1000))
            with host_syncs.count_syncs() as counter:
                trainer.train_step(step_data)
            assert not counter.syncs
            assert counter.operator_count > 500
