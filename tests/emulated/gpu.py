"""A `cuda.launch` for CPU tensors. Kernels run from their source, but those with `wgmma` are redone in torch."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F

from sparsetrain import csrc
from sparsetrain.kernels.signatures import check_arguments, signature

THREADS = {
    "ffn_entries": 128,
    "spmm": 256,
    "three_layer_expand": 128,
    "spmspv": 128,
    "rlc_csc_expand": 256,
}


class TensorMap:
    """Stands in for `cuda.tensor_map`, and keeps the tensor for the kernels that are redone in torch."""

    def __init__(self, tensor, rows):
        self.tensor = tensor

    def getPtr(self):
        return self.tensor.data_ptr()


def twell_gate(x, weight, bias, words, counts, firing, counted, *_):
    g = F.linear(x.float(), weight.float(), bias).to(x.dtype)
    fired = F.pad(~(g <= 0), (0, counts.shape[1] * 128 - len(weight))).view(*counts.shape, 128)
    counts.copy_(fired.sum(2))
    token, cell, column = fired.nonzero().T
    slot, neuron = fired.cumsum(2)[fired] - 1, cell * 128 + column
    words[token, slot // 4, cell, slot % 4] = (
        neuron << 16 | g.view(torch.int16)[token, neuron].long() & 0xFFFF
    ).int()
    firing += neuron[... if counted is None else counted[token]].bincount(minlength=len(weight))


def union_sample(
    x, weight, bias, order, members, lengths, spans, tallies, out, which, tokens, hidden, capacity
):
    for code in spans[which, : tallies.view(torch.int32)[4 + which]].tolist():
        tile, first = divmod(code // 4 * 64, capacity)
        columns = slice(first, min(first + (code % 4 + 1) * 64, lengths[tile]))
        rows, neurons = x[order[tile * 128 :][:128]], members[tile, columns]
        product = F.linear(
            rows.float(), weight[neurons].float(), None if bias is None else bias[neurons]
        )
        out[tile * 128 :][: len(rows), columns] = product


def union_products(
    entries, sizes, members, lengths, order, first, second, bias, *rest, COLUMNS, PAIR, WIDE, ADD
):
    (*outs, owners, capacity, _, _, _), height, values = (
        rest,
        64 if COLUMNS else 128,
        PAIR + COLUMNS,
    )
    assert sizes[-1] == 0
    fields, sizes = (
        entries.view(torch.int16).view(owners, capacity // 64, height * 64, -1),
        sizes[:-1].view(owners, -1),
    )
    for owner, length in enumerate(lengths.tolist()):
        left = torch.zeros(values, height, capacity)
        for bucket in range(max(-(-length // 64), 1)):
            found = fields[owner, bucket, : sizes[owner, bucket]]
            place = found[:, 0].long()
            left[:, place // 64, bucket * 64 + place % 64] = found.view(first.dtype)[
                :, 1 : values + 1
            ].T.float()
        sources = [first] * (values - 1) + [second]
        parts = [
            part[:, :length] @ of[members[owner, :length]].float()
            for part, of in zip(left, sources, strict=True)
        ]
        to = order[owner * height :][:height]
        for at, part in enumerate(parts if COLUMNS else [sum(parts, 0 if bias is None else bias)]):
            outs[at][to] = (part[: len(to)] + (outs[at][to] if ADD and at < PAIR else 0)).to(
                outs[at].dtype
            )


class EmulatedGpu:
    def __init__(self, folder):
        self._folder, self._libraries = folder, {}
        shutil.copytree(Path(csrc.__file__).parent, folder, dirs_exist_ok=True)
        for header in Path(__file__).parent.glob("*.cuh"):
            shutil.copy(header, folder)

    def _library(self, source, switches):
        defines = [f"-D{name}={value}" for name, value in switches.items()]
        file = self._folder / f"{source}{''.join(defines)}.so"
        if file not in self._libraries:
            options = [
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                "-fno-strict-aliasing",
                "-fno-gnu-unique",
                "-w",
            ]
            command = [
                "g++",
                *options,
                *defines,
                "-o",
                file,
                "-x",
                "c++",
                self._folder / f"{source}.cu",
            ]
            subprocess.run(command, check=True)
            self._libraries[file] = ctypes.CDLL(file)
        return self._libraries[file]

    def launch(self, name, like, *, grid, arguments, shared_bytes=0, defines=None, pdl=False):
        switches = defines or {}
        check_arguments(name, arguments)  # at every launch, where the product checks only the first
        arguments = [arguments[parameter.name] for parameter in signature(name)]
        if name in globals():
            return globals()[name](
                *(a.tensor if isinstance(a, TensorMap) else a for a in arguments), **switches
            )
        source, kernel = name.partition(".")[0], name.rpartition(".")[2]
        library = self._library(source, switches)
        warps = switches.get("WARPS") or switches.get("BANDS", 0) * switches.get("DEPTHS", 0)
        threads = 32 * warps if warps and name == source else THREADS.get(source, 1024)
        values = (ctypes.c_int64 * 24)(
            *(a.data_ptr() if torch.is_tensor(a) else a or 0 for a in arguments)
        )
        library.emulate.restype = ctypes.c_bool
        assert library.emulate(library[f"{kernel}_hopper"], grid, threads, shared_bytes, values), (
            "threads wait for ever"
        )
