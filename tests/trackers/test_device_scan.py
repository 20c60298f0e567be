import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from deltastore.trackers import scan as scanning
from deltastore.trackers.scan import scan_on_device
from deltastore.trackers.torch_scan import fingerprints_in_torch
from tests.support.columns import check_kernel, column
from tests.support.devices import on_each_device
from tests.support.processes import on_ranks


def test_the_triton_kernel_agrees_with_torch_in_the_interpreter():
    pytest.importorskip("triton")
    code = """
from deltastore.trackers.triton_scan import scan_in_triton
from tests.support.columns import check_kernel
check_kernel(scan_in_triton)
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def test_the_triton_kernel_compiles_for_a_gpu(tmp_path):
    """The interpreter accepts more than the compiler does."""
    pytest.importorskip("triton")
    on_ranks(1, compile_as_a_launch_would, tmp_path)  # Triton's compiler is noisy at exit.


def compile_as_a_launch_would(cache):
    import triton
    from triton.backends.compiler import GPUTarget

    from deltastore.trackers.triton_scan import kernel_arguments, scan_kernel

    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", 90, 32)})
    triton.runtime.driver._active, os.environ["TRITON_CACHE_DIR"] = driver, str(cache)
    columns = [column(9, 16), column(9, 1)[:, 0], column(9, 301, torch.float16)]
    for flags in (None, torch.zeros(9, dtype=torch.bool)):
        arguments = kernel_arguments(columns, torch.zeros(9, dtype=torch.int64), flags)
        assert scan_kernel.warmup(grid=(1,), **arguments).asm["cubin"]


@pytest.mark.cuda
def test_the_triton_kernel_agrees_with_torch_on_a_gpu():
    kernel = scanning._kernel_for(torch.device("cuda", 0))
    assert kernel.__name__ == "scan_in_triton"
    check_kernel(kernel, "cuda")


@on_each_device
def test_columns_may_be_transposed_or_on_the_cpu(rig):
    columns = [column(50, 6, layout="transposed"), column(50, 3)]
    prints = torch.zeros(50, dtype=torch.int64).to(rig.device)
    with mock.patch.object(scanning, "_PIECE_BYTES", 300):
        scan_on_device([columns[0].to(rig.device), columns[1]], prints, None)
    assert torch.equal(prints.cpu(), fingerprints_in_torch(columns))
