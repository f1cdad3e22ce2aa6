"""Compile every kernel that a training step, decoding or a 16-bit product launches, for a GPU that need not be there.

Run as a script, since the rest of the suite has Triton in interpreter mode. Prints one JSON list.
Its arguments are the compute capability, and `decoding` for those kernels in place of the others.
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
from sparsetrain.kernels import tiling
from sparsetrain.kernels.decode import few_hidden, skip_columns
from sparsetrain.kernels.ffn.twell_pack import twell_pack
from sparsetrain.kernels.gptq_columns import gptq_columns
from sparsetrain.kernels.gram.gram_triangle import gram_triangle
from sparsetrain.kernels.gram.gram_twell import gram_twell
from sparsetrain.ops.ffn import decoding
from sparsetrain.ops.ffn.backends import triton as triton_passes
from sparsetrain.ops.ffn.block import Block
from sparsetrain.ops.strassen import triton_passes as strassen_passes


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Return the list in which the compiled kernels gather."""
    compiled, launch = [], triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = lambda self, *a, warmup, **k: compiled.append(
        launch(self, *a, warmup=True, **k)
    )
    tiling.tuning = lambda device: tiling.HOPPER if capability == 90 else tiling.PORTABLE
    tiling.sm_count = lambda device: 132
    few_hidden.supports_pdl = skip_columns.supports_pdl = lambda device: capability >= 90
    return compiled


def empty_block(hidden, neurons, dtype, gated, extras):
    gate, up, down = (
        torch.empty(shape, dtype=dtype) for shape in [(neurons, hidden)] * 2 + [(hidden, neurons)]
    )
    biases = [
        torch.empty(size, dtype=dtype) if extras else None for size in (neurons, neurons, hidden)
    ]
    return Block(
        gate, up if gated else None, down, biases[0], biases[1] if gated else None, biases[2]
    )


def decode(block):
    for tokens in (1, 5):
        decoding._fired_rows_in_kernels(block.gate.new_empty(tokens, len(block.down)), block)


def step(block):
    x, extras = block.gate.new_empty(256, len(block.down)), block.down_bias is not None
    counted = torch.ones(len(x), dtype=torch.bool) if extras else None
    saved = triton_passes.empty_saved(x, block)
    triton_passes.forward(x, block, counted, saved)
    triton_passes.backward(x, block, counted, saved, x, torch.zeros(()), True, True)


def products(dtype):
    x, out = torch.ones(4096, 512, dtype=dtype), torch.empty(1, 512, 512)
    gram_triangle(x[None], out, add=True)
    gram_twell(TwELL.from_dense(x[:8]), out[0], add=False)
    twell_pack(x)
    vector = torch.zeros(512, dtype=torch.int64)
    gptq_columns([out[0], out[0], out[0].char(), out[0], out[0], vector, out[0]], 0, 128, -8, 7)
    strassen_passes.multiply(x.T, None, out[0], levels=1, add=False)


def stack_bytes(kernel):
    """Spilled registers go there."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    run = decode if sys.argv[2:] == ["decoding"] else step
    run(empty_block(2048, 5632, torch.bfloat16, gated=True, extras=False))
    run(empty_block(100, 200, torch.float16, gated=False, extras=True))
    if run is step:
        products(torch.bfloat16)
    facts = [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "wgmma": "wgmma" in kernel.asm["ptx"],
            "mma": "mma" in kernel.asm["ptx"],
            "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
            "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])),
            "wide_copies": "cp.async.cg" in kernel.asm["ptx"],
            "stack": stack_bytes(kernel),
        }
        for kernel in kernels
    ]
    print(json.dumps(facts))
