"""Unsupported GPUs and drivers, simulated by replacing torch's CUDA queries."""

import os
import warnings

import pytest
import torch

from sonant.errors import SonantError
from sonant.utils.device import select_device

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def simulate_cuda(monkeypatch):
    def simulate(**results):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        defaults = {"is_available": True, "device_count": 1, "get_arch_list": ARCHITECTURES}
        for name, result in (defaults | results).items():
            monkeypatch.setattr(torch.cuda, name, result if callable(result) else lambda *_, r=result: r)

    return simulate


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (13, 0)])
def test_gpu_without_kernels_is_named_with_requirement_and_remedy(simulate_cuda, capability, capsys):
    simulate_cuda(get_device_capability=capability, get_device_name="Tesla Test")
    with pytest.raises(
        SonantError, match=r"Tesla Test \(sm_\d+\); it requires one of sm_75.*install"
    ) as error:
        select_device("cuda")
    assert select_device("auto").type == select_device("cpu").type == "cpu"
    assert str(error.value) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((7, 5), ARCHITECTURES), ((8, 9), ARCHITECTURES), ((9, 0), ["sm_90a"]), ((13, 0), ["compute_120"])],
)
def test_compatible_gpu_is_selected(simulate_cuda, capability, architectures):
    simulate_cuda(get_device_capability=capability, get_arch_list=architectures)
    assert select_device("auto").type == "cuda"


def warn_of_old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Update.", stacklevel=1)
    return False


@pytest.mark.parametrize(("is_available", "device_count"), [(warn_of_old_driver, 0), (False, 1)])
def test_old_driver_is_reported(simulate_cuda, is_available, device_count, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 535.54'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    simulate_cuda(is_available=is_available, device_count=device_count)
    with pytest.raises(SonantError, match=r"NVIDIA A100 with driver 535\.54.*supports CUDA 13\.0"):
        select_device("cuda")


def test_machine_without_gpu_uses_the_cpu_silently(simulate_cuda, capsys):
    simulate_cuda(is_available=False, device_count=0)
    assert select_device("auto").type == "cpu"
    assert not capsys.readouterr().err
