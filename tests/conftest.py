"""The suite's shared fixtures, and the settings that keep it offline, repeatable and fast."""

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
    # Triton reads this when a kernel is defined, so it must be set before any kernel is imported.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
# DeepSpeed keeps one device type for a whole process, so ZeRO on a GPU is tested in a `RankGroup`.
os.environ["DS_ACCELERATOR"] = "cpu"

# Importing the libraries creates a million objects, which the garbage collector would scan again
# and again. On a GPU the default stays, since garbage may hold memory that the next test needs.
GC_THRESHOLD = gc.get_threshold() if torch.cuda.is_available() else (100_000, 20, 20)
gc.set_threshold(*GC_THRESHOLD)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    # Freezing makes every `gc.collect()` of a benchmark or a `Trainer` skip the libraries' objects.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would otherwise report leaks at exit.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests away from the user's own cache and atlas."""
    os.environ["SPARSETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SPARSETRAIN_ATLAS"] = str(tmp_path_factory.mktemp("atlas") / "atlas.json")


@pytest.fixture(autouse=True, scope="session")
def gc_threshold_in_subprocesses(tmp_path_factory):
    """Give every Python process that a test starts the same `GC_THRESHOLD`."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(f"import gc\ngc.set_threshold{GC_THRESHOLD}\n")
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in paths if path)


def skip_overflow_checks(interpreter):
    """Do not repeat each integer operation in 64 bits, for a check that only `debug` makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def cache_numpy_dtypes(interpreter):
    """Convert each of Triton's scalar types to NumPy's only once."""
    scalar_dtype = functools.cache(interpreter._get_np_dtype)
    pointer_dtype = interpreter._get_np_dtype(interpreter.tl.pointer_type(interpreter.tl.int8))

    def numpy_dtype(triton_type):
        scalar = triton_type.scalar
        return pointer_dtype if scalar.is_ptr() else scalar_dtype(scalar)

    interpreter._get_np_dtype = numpy_dtype


def cache_block_types(interpreter):
    """Build and validate each block type once, and not for every intermediate value."""
    original_init = interpreter.tl.block_type.__init__
    attributes = {}

    def cached_init(self, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in attributes:
            original_init(self, element_ty, shape)
            attributes[key] = dict(vars(self))
        vars(self).update(attributes[key])

    interpreter.tl.block_type.__init__ = cached_init


def patch_language_once_per_launch(interpreter):
    """Patch `triton.language` once per module and launch, and not at every call in a kernel."""
    original_patch = interpreter._patch_lang
    original_launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return original_patch(function)

    def launch(*args, **kwargs):
        patched_modules.clear()
        return original_launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch


@pytest.fixture(autouse=True, scope="session")
def fast_triton_interpreter():
    """Spare Triton's interpreter the work that changes no result, which is most of its time."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    skip_overflow_checks(interpreter)
    cache_numpy_dtypes(interpreter)
    cache_block_types(interpreter)
    patch_language_once_per_launch(interpreter)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernel_device(monkeypatch):
    """A device on which Triton's kernels run: a GPU, or the CPU with Triton's interpreter.

    The test fails if `sparse_ffn` falls back to the PyTorch reference.
    """
    pytest.importorskip("triton")
    from sparsetrain.common import devices
    from sparsetrain.ops import packed
    from sparsetrain.ops.ffn.backends import reference

    monkeypatch.setattr(reference, "forward", lambda *_: pytest.fail("fell back to the reference"))
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(devices, "kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(
        packed, "kernel_unsupported_reason", lambda *_: "the interpreter runs only Triton's kernels"
    )
    monkeypatch.setattr(devices, "triton_unsupported_reason", lambda _: None)
    return "cpu"


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def each_kernel_backend(request, kernel_device, monkeypatch):
    """`kernel_device`, once with only Triton's kernels and once with Hopper's CUDA kernels.

    The first run must launch no kernel of csrc/, and the second must launch at least one.
    """
    from sparsetrain.kernels import cuda

    if request.param == "triton":
        monkeypatch.setattr(cuda, "is_hopper", lambda _: False)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    original_launch = cuda.launch
    launched = []

    def recording_launch(kernel, *args, **kwargs):
        original_launch(kernel, *args, **kwargs)
        launched.append(kernel)

    monkeypatch.setattr(cuda, "launch", recording_launch)
    yield kernel_device
    assert bool(launched) == (request.param == "hopper")


@pytest.fixture(scope="session")
def emulated_gpu(tmp_path_factory):
    """One emulator for the whole session, so that each kernel is compiled only once."""
    from emulated.gpu import EmulatedGpu

    return EmulatedGpu(tmp_path_factory.mktemp("emulated"))


@pytest.fixture
def csrc_device(emulated_gpu, monkeypatch):
    """A device on which the kernels of csrc/ run: a GPU, or the CPU through tests/emulated/.

    Deterministic mode fills new tensors with NaN or with the largest integer, so a kernel that
    reads what was never written gives a wrong result.
    """
    if not torch.cuda.is_available():
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        from emulated.gpu import TensorMap

        monkeypatch.setattr("sparsetrain.kernels.cuda.launch", emulated_gpu.launch)
        monkeypatch.setattr("sparsetrain.kernels.cuda.tensor_map", TensorMap)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield "cuda" if torch.cuda.is_available() else "cpu"
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A group of two worker processes, which the distributed tests share."""
    from rank_group import RankGroup

    group = RankGroup(2, tmp_path_factory)
    yield group
    group.close()


@pytest.fixture
def own_atlas(tmp_path, monkeypatch):
    """The path of the user's atlas, which does not exist yet. The shipped atlas is empty too."""
    from sparsetrain.atlas import records, zones

    shipped = tmp_path / "shipped.json"
    shipped.write_text('{"format": "sparsetrain/atlas", "version": 1, "records": []}')
    monkeypatch.setattr(records, "SHIPPED_ATLAS", shipped)
    monkeypatch.setenv("SPARSETRAIN_ATLAS", str(tmp_path / "own" / "atlas.json"))
    zones.clear_caches()
    yield records.user_atlas_path()
    zones.clear_caches()
