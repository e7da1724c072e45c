"""Detection of native bfloat16 support. Emulated bfloat16 is many times slower than float32."""

import functools

import torch


@functools.cache
def has_fast_bfloat16(device_type: str) -> bool:
    """Return whether `device_type`, `cpu` or `cuda`, multiplies bfloat16 natively."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # The CPU flag excludes emulation, and the oneDNN check respects an instruction set limit.
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())
