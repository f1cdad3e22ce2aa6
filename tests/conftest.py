import dataclasses
import functools
import gc
import importlib.util
import os
import shutil

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")

# The libraries leave a million objects, which the collector would otherwise walk again and again as they load.
# On a GPU, garbage that waits holds memory that the next test needs.
GC_THRESHOLD = gc.get_threshold() if torch.cuda.is_available() else (100_000, 20, 20)
gc.set_threshold(*GC_THRESHOLD)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # so that each `gc.collect()` of a benchmark or a `Trainer` skips the libraries


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SPARSETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SPARSETRAIN_ATLAS"] = str(tmp_path_factory.mktemp("atlas") / "atlas.json")


@pytest.fixture(autouse=True, scope="session")
def children_collect_as_rarely(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(f"import gc\ngc.set_threshold{GC_THRESHOLD}\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    )


@pytest.fixture(autouse=True, scope="session")
def lean_interpreter():
    """Spare Triton's interpreter the work that changes no result, which is most of its time."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    numpy_type = functools.cache(interpreter._get_np_dtype)
    pointer = interpreter._get_np_dtype(interpreter.tl.pointer_type(interpreter.tl.int8))
    interpreter._get_np_dtype = lambda kind: (
        pointer if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )

    # It builds and validates the type of every intermediate block anew.
    blocks, build = {}, interpreter.tl.block_type.__init__

    def build_once(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            build(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    interpreter.tl.block_type.__init__ = build_once

    # It patches the language at every call inside a kernel, where once for each module and launch will do.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernel_device(monkeypatch):
    """A device on which `sparse_ffn` can only run kernels: a GPU, or the interpreter."""
    pytest.importorskip("triton")
    from sparsetrain.common import devices
    from sparsetrain.ops import packed
    from sparsetrain.ops.ffn.backends import reference

    monkeypatch.setattr(reference, "forward", lambda *_: pytest.fail("fell back to plain torch"))
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(devices, "kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(
        packed, "kernel_unsupported_reason", lambda *_: "the interpreter runs only Triton's kernels"
    )
    monkeypatch.setattr(devices, "triton_unsupported_reason", lambda _: None)
    return "cpu"


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def either_kernels(request, kernel_device, monkeypatch):
    """`kernel_device`, once with Triton's kernels alone and once with those of csrc/, one of which must then run."""
    from sparsetrain.kernels import cuda

    launched, launch = [], cuda.launch
    if request.param == "triton":
        monkeypatch.setattr(cuda, "is_hopper", lambda _: False)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(
        cuda, "launch", lambda name, *rest, **more: launched.append(launch(name, *rest, **more))
    )
    yield kernel_device
    assert bool(launched) == (request.param == "hopper")


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    from emulated.gpu import EmulatedGpu

    return EmulatedGpu(tmp_path_factory.mktemp("emulated"))


@pytest.fixture
def csrc_device(emulated, monkeypatch):
    """A device for the kernels of csrc/: a GPU, or the CPU with their sources compiled for it.

    New tensors start as NaN or as the largest integer, so that reading what was never written shows.
    """
    if not torch.cuda.is_available():
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        from emulated.gpu import TensorMap

        monkeypatch.setattr("sparsetrain.kernels.cuda.launch", emulated.launch)
        monkeypatch.setattr("sparsetrain.kernels.cuda.tensor_map", TensorMap)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield "cuda" if torch.cuda.is_available() else "cpu"
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    from rank_group import RankGroup

    group = RankGroup(2, tmp_path_factory)
    yield group
    group.close()


@pytest.fixture
def own_atlas(tmp_path, monkeypatch):
    """An empty atlas of the user's, and none that ships."""
    from sparsetrain.atlas import records, zones

    (tmp_path / "shipped.json").write_text(
        '{"format": "sparsetrain/atlas", "version": 1, "records": []}'
    )
    monkeypatch.setattr(records, "SHIPPED", tmp_path / "shipped.json")
    monkeypatch.setenv("SPARSETRAIN_ATLAS", str(tmp_path / "own" / "atlas.json"))
    zones.forget()
    yield records.own_file()
    zones.forget()
