"""Compile the Triton kernels for a GPU that need not be present, and describe them in JSON.

    python compile_kernels.py CAPABILITY           the FFN's training, gram, GPTQ, Strassen and Muon
    python compile_kernels.py CAPABILITY decoding  the FFN's kernels for a few tokens
    python compile_kernels.py CAPABILITY gemms     the FFN's training and gram, at usual sizes
    python compile_kernels.py CAPABILITY fp8       the gate GEMM in FP8
    python compile_kernels.py CAPABILITY quantized the kernels for 4-bit and 8-bit weights
    python compile_kernels.py CAPABILITY layer     RoPE, RMSNorm's backward and the FP8 casts

The tests run this as a script, because their own process has Triton in interpreter mode.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparsetrain.formats import TwELL
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.kernels import tiling
from sparsetrain.kernels.decode import few_hidden, quantized, skip_columns
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.kernels.ffn.twell_gate import twell_gate
from sparsetrain.kernels.gptq_columns import gptq_columns
from sparsetrain.kernels.gram.gram_triangle import gram_triangle
from sparsetrain.kernels.gram.gram_twell import gram_twell, twell_pack
from sparsetrain.kernels.layer.fp8_cast import fp8_cast, fp8_transpose
from sparsetrain.kernels.layer.rms_norm import rms_norm_backward
from sparsetrain.kernels.layer.rope import rope, rope_backward
from sparsetrain.kernels.nesterov import nesterov
from sparsetrain.ops.ffn import decoding
from sparsetrain.ops.ffn.backends import triton as ffn_backend
from sparsetrain.ops.ffn.interface import FfnWeights
from sparsetrain.ops.strassen import algorithm
from sparsetrain.ops.strassen.backends import triton as strassen_backend


class FakeDriver:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Make every launch only compile its kernel, and return the list that collects the kernels."""
    kernels = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    triton.runtime.driver.set_active(FakeDriver(capability))
    triton.JITFunction.run = compile_only
    tiling.tuning = lambda device: tiling.tuning_for_capability(capability // 10)
    tiling.sm_count = lambda device: 132
    for module in (few_hidden, quantized, skip_columns):
        module.supports_pdl = lambda device: capability >= 90
    return kernels


def empty_weights(hidden, neurons, dtype, gated, bias):
    return FfnWeights(
        gate=torch.empty(neurons, hidden, dtype=dtype),
        up=torch.empty(neurons, hidden, dtype=dtype) if gated else None,
        down=torch.empty(hidden, neurons, dtype=dtype),
        gate_bias=torch.empty(neurons, dtype=dtype) if bias else None,
        up_bias=torch.empty(neurons, dtype=dtype) if bias and gated else None,
        down_bias=torch.empty(hidden, dtype=dtype) if bias else None,
    )


def launch_decoding(weights, squared):
    for tokens in (1, 5):
        x = weights.gate.new_empty(tokens, len(weights.down))
        decoding._fired_rows_triton(x, weights, squared)


def launch_training_step(weights, squared):
    """Launch forward and backward. An FFN with biases gets a token mask too."""
    x = weights.gate.new_empty(256, len(weights.down))
    token_mask = None if weights.down_bias is None else torch.ones(len(x), dtype=torch.bool)
    saved = ffn_backend.empty_saved(x, weights)
    ffn_backend.forward(x, weights, squared, token_mask, saved)
    ffn_backend.backward(
        x,
        weights,
        squared,
        token_mask,
        saved,
        dy=x,
        d_l1=torch.zeros(()),
        needs_input_grad=True,
        needs_weight_grads=True,
    )


def launch_gram_gptq_and_strassen(dtype):
    x = torch.ones(4096, 512, dtype=dtype)
    square = torch.empty(512, 512)
    gram_triangle(x[None], square[None], add=True)
    symmetric = square[None].to(dtype)
    gram_triangle(symmetric, torch.empty_like(symmetric), add=False, beta=-2.0)
    gram_twell(TwELL.from_dense(x[:8]), square, add=False)
    twell_pack(x)
    codes = square.char()
    groups = torch.zeros(512, dtype=torch.int64)
    gptq_columns(
        weights=square,
        targets=square,
        codes=codes,
        scales=square,
        zero_points=square,
        groups=groups,
        feedback=square,
        first=0,
        end=128,
        low=-8,
        high=7,
    )
    strassen_backend.multiply(x[:256], x[:256], x.new_empty(256, 256), levels=1, gram=None)
    block = algorithm.GramBlock(square[:256, 256:], True, torch.ones(512).double().chunk(2))
    strassen_backend.multiply(x.T[256:], x.T[:256], square[256:, :256], levels=1, gram=block)


def launch_gemms():
    launch_training_step(empty_weights(2048, 5632, torch.bfloat16, gated=True, bias=False), False)
    gram_triangle(torch.ones(1, 4096, 512, dtype=torch.bfloat16), torch.empty(1, 512, 512), True)


def launch_fp8_gate():
    x = torch.ones(4096, 512, dtype=torch.bfloat16)
    cast = x.to(torch.float8_e4m3fn)
    scale = torch.ones(())
    twell_gate(x, x, bias=None, fp8=Fp8Operands(cast, scale, cast, scale))


def launch_layer():
    for q_heads, kv_heads, head_size in ((32, 32, 64), (32, 8, 128)):
        qkv = torch.empty(1, 16, q_heads + 2 * kv_heads, head_size, dtype=torch.bfloat16)
        table = qkv[:, :, 0]
        for gains in ([], [torch.ones(head_size)] * 2):
            rope(qkv, qkv, table, table, gains, 1e-6, q_heads)
            gradients = qkv.split([q_heads, kv_heads, kv_heads], 2)
            rope_backward(gradients, qkv if gains else None, table, table, gains, 1e-6)
        x = qkv.new_empty(16, q_heads * head_size)
        rms_norm_backward(x, x[0].float(), x, x, 1e-6)
    cast, _ = fp8_cast(x, torch.ones(()), torch.float8_e5m2, transpose=True)
    fp8_cast(x.float(), torch.ones(()), torch.float8_e4m3fn, transpose=False)
    fp8_transpose(cast)


def launch_quantized():
    schemes = (4, 128, torch.bfloat16), (8, 24, torch.float16), (8, 128, torch.bfloat16)
    for bits, group_size, dtype in schemes:
        codes = torch.empty(100, 1152, dtype=torch.uint8)
        scales = torch.empty(100, 1152 // group_size, dtype=dtype)
        zero_points = None if bits == 4 else scales.byte()
        weight = QuantizedMatrix.from_codes(codes, bits, scales, zero_points)
        for tokens in (1, 128):
            quantized.quantized_linear(scales.new_empty(tokens, 1152), weight, scales[:, 0])
        quantized.expand(weight)
        quantized.quantized_hidden(scales.new_empty(1, 1152), weight, scales[:, 0], bits == 8)


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True
        )


def stack_bytes(kernel):
    """Return the size of the kernel's stack frame, which is where spilled registers go."""
    return int(re.search(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))[1])


def instructions_per_mma(kernel):
    """Return how many instructions the GEMM's main loop has for each `mma.sync`."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(kernel, "-sass"))
    sass = {int(address, 16): instruction for address, instruction in lines}
    loops = [
        [sass[address] for address in sass if int(branch[1], 16) <= address <= end]
        for end, instruction in sass.items()
        if (branch := re.search(r"BRA.*0x([0-9a-f]+)", instruction))
    ]
    main_loop = min((loop for loop in loops if "HMMA" in "".join(loop)), key=len)
    return len(main_loop) / "".join(main_loop).count("HMMA")


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "stack_bytes": stack_bytes(kernel),
        "wgmma": "wgmma" in ptx,
        "mma": "mma" in ptx,
        "fp8_mma": bool(re.search(r"mma\S*\.e4m3\.e4m3", ptx)),
        "pdl_wait": "griddepcontrol.wait" in ptx,
        "vectorized_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", ptx)),
        "two_byte_accesses": len(re.findall(r"(ld|st)\.global\.b16", ptx)),
        "vectorized_cp_async": "cp.async.cg" in ptx,
        # What a thread block copies with the 16-byte asynchronous loads in its code.
        "cp_async_bytes": ptx.count("cp.async.cg") * 16 * 32 * kernel.metadata.num_warps,
    }


def main():
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    if sys.argv[2:] == ["gemms"]:
        launch_gemms()
        gemms = [
            describe(kernel) | {"instructions_per_mma": instructions_per_mma(kernel)}
            for kernel in kernels
            if "mma" in kernel.asm["ptx"]
        ]
        print(json.dumps(gemms))
        return
    modes = {"quantized": launch_quantized, "fp8": launch_fp8_gate, "layer": launch_layer}
    if sys.argv[2:] and sys.argv[2] in modes:
        modes[sys.argv[2]]()
        print(json.dumps([describe(kernel) for kernel in kernels]))
        return
    is_decoding = sys.argv[2:] == ["decoding"]
    launch = launch_decoding if is_decoding else launch_training_step
    for squared in (False, True):
        launch(empty_weights(2048, 5632, torch.bfloat16, gated=True, bias=False), squared)
        launch(empty_weights(100, 200, torch.float16, gated=False, bias=True), squared)
    if not is_decoding:
        launch_gram_gptq_and_strassen(torch.bfloat16)
        square = torch.empty(512, 512)
        nesterov(square, square, square.bfloat16(), square[0, 0], decay=0.95)
    print(json.dumps([describe(kernel) for kernel in kernels]))


if __name__ == "__main__":
    main()
