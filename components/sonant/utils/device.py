"""Device selection with a CUDA compatibility check, and detection of fast bfloat16 and int8 support."""

import re
import subprocess
import warnings
from contextlib import suppress
from functools import cache
from typing import Literal

import torch

from sonant.errors import SonantError
from sonant.utils.console import log_message

_REINSTALL_REMEDY = "install torch and torchaudio built for a CUDA version that supports it (see pytorch.org)"

_log_once = cache(log_message)


def select_device(name: Literal["auto", "cpu", "cuda"] = "auto", workers: int = 1) -> torch.device:
    """If this torch build cannot use the GPU, `cuda` raises the reason; `auto` logs it and uses the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    if problem := _find_cuda_problem(workers):
        if name == "cuda":
            raise SonantError(problem)
        _log_once(f"Using the CPU, because {problem} Set the device to cpu to skip this check.")
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    if (gpus := torch.cuda.device_count()) < workers:
        raise SonantError(
            f"device cuda needs one GPU per worker: {workers} worker(s), but torch finds {gpus} GPU(s)"
        )
    return torch.device("cuda")


def _find_cuda_problem(gpu_count: int) -> str | None:
    """Describe why one of the first `gpu_count` GPUs cannot run this torch build, or return None."""
    if not torch.version.cuda:  # a CPU or ROCm build
        return None
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            architectures = torch.cuda.get_arch_list()
            for index in range(min(gpu_count, torch.cuda.device_count())):
                major, minor = torch.cuda.get_device_capability(index)
                if architectures and not any(_is_compatible(entry, major, minor) for entry in architectures):
                    return (
                        f"{build} has no kernels for the GPU {torch.cuda.get_device_name(index)} "
                        f"(sm_{major}{minor}); it requires one of {', '.join(architectures)}. "
                        f"Use another GPU, or {_REINSTALL_REMEDY}."
                    )
            return None
        # `device_count` queries NVML, which also lists the GPUs of a driver that CUDA rejects.
        causes = [str(warning.message).partition(". ")[0] for warning in caught]
        if not (torch.cuda.device_count() or any("too old" in cause for cause in causes)):
            return None
    cause = f" ({causes[0]})" if causes else ""
    return (
        f"{build} cannot initialise {_query_gpu_and_driver()}{cause}. "
        f"Update the NVIDIA driver to one that supports CUDA {torch.version.cuda}, or {_REINSTALL_REMEDY}."
    )


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """A binary (`sm_86`) runs on later minor versions only; PTX (`compute_86`) runs on any later GPU."""
    built = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return built <= (major, minor) and (built[0] == major or architecture.startswith("compute"))


def _query_gpu_and_driver() -> str:
    """Uses nvidia-smi, since torch cannot name a GPU without initialising CUDA."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        command = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        name, driver = subprocess.check_output(command, text=True, timeout=10).strip().rsplit(", ", 1)
        return f"the GPU {name} with driver {driver}"
    return "the GPU"


def get_free_gpu_bytes(device: torch.device) -> int:
    """Includes the memory that torch's allocator has cached."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def has_fast_bfloat16(device: torch.device) -> bool:
    """Hardware without bfloat16 instructions emulates them, many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # The second check respects ONEDNN_MAX_CPU_ISA.
    return bool(
        torch.cpu.get_capabilities().get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def cast_to_autocast_dtype(x: torch.Tensor) -> torch.Tensor:
    """Returns `x` unchanged outside autocast."""
    device_type = x.device.type
    return x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x


def has_fast_int8(device: torch.device) -> bool:
    """Whether torch has fast int8 matmuls on `device`."""
    on_x86 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx2"))
    return on_x86 and torch.backends.mkldnn.is_available()
