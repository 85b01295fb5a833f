"""The Triton CTC kernel: on the GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util

import numpy as np
import pytest
import torch

from sonant.dataset.batch import LabelBatch
from sonant.objectives.ctc import compute_ctc_loss

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def kernel_module():
    return importlib.import_module("sonant.objectives.ctc_kernel")


@pytest.mark.parametrize("blank_id", [0, 5])
def test_loss_and_gradient_match_torch(kernel_module, monkeypatch, blank_id):
    if DEVICE.type == "cpu":
        interpreter = importlib.import_module("triton.runtime.interpreter")
        kernel = interpreter.InterpretedFunction(kernel_module._ctc_kernel.fn)
        monkeypatch.setattr(kernel_module, "_ctc_kernel", kernel)
    rng = np.random.default_rng(0)
    # Repeated tokens, an exact fit, too few frames, no label, no frames, and over 128 states.
    labels = [[1, 1, 2, 3, 3], [1, 1, 2], [1, 1, 2], [], [], [2], [1, 2, 3, 4] * 17]
    lengths, batch = torch.tensor([20, 4, 3, 5, 0, 0, 75]), LabelBatch.collate(list(map(np.array, labels)))
    logits = torch.tensor(rng.normal(0, 2, (len(labels), 80, 6)), dtype=torch.float32, requires_grad=True)

    expected = compute_ctc_loss(logits.log_softmax(2), lengths, batch, blank_id)
    inputs = (x.to(DEVICE) for x in (logits.log_softmax(2), lengths, batch.ids, batch.lengths))
    actual = kernel_module.compute_fused_ctc_loss(*inputs, blank_id).cpu()

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, logits) for x in (actual, expected)), atol=2e-4, rtol=0
    )


def test_kernel_compiles_for_cuda(kernel_module, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = kernel_module._ctc_kernel
    types = ["*fp32", "*i64", "*i32", "*i32", "*fp32", "i32", "i32", "constexpr", "constexpr"]
    constants = {"log_zero": kernel_module.LOG_ZERO, "block_size": 512}
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]
