"""Build and install the wheel, and run a new user's commands from it, outside the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from training_cases import column, rows

ROOT = Path(__file__).parents[1]
TRAIN = "train smoke data.path=text.txt run.dir=runs/first train.accelerator=cpu"
SMALL_JOB = "--data text.txt --samples 4 --device cpu"
CHAIN = {
    "resume": TRAIN,
    "export": "export runs/first --out models/first",
    "eval": f"eval models/first {SMALL_JOB} --json",
    "hessians": f"hessians models/first {SMALL_JOB} --out hessians --json",
    "quantize": (
        f"quantize models/first {SMALL_JOB} --hessians hessians --out models/int4 --eval-samples 2"
    ),
    "eval int4": f"eval models/int4 {SMALL_JOB} --json",
    "prune": f"prune models/first {SMALL_JOB} --out models/half --eval-samples 2 --json",
    "generate": (
        "generate models/half --prompt The --max-new-tokens 4 --ignore-end --pack "
        "--device cpu --json"
    ),
    "atlas": "atlas --json",
}
# The commands share one process, because its imports take longer than all of them together.
# The script prints the output of each command, and the file of each of our modules that was loaded.
IN_ONE_PROCESS = """
import contextlib, io, json, sys
from sparsetrain.cli.main import main

printed = {}
for name, line in json.loads(sys.argv[1]).items():
    sys.argv[1:] = line.split()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main()
        except SystemExit as end:
            assert not end.code, line
    printed[name] = out.getvalue()
names = [name for name in sys.modules if name.partition(".")[0] == "sparsetrain"]
print(json.dumps([printed, [sys.modules[name].__file__ for name in names]]))
"""


def files_in(folder):
    """Return the files below `folder`, following the links to callbacks/, configs/ and csrc/."""
    paths = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
    return {
        path.relative_to(folder)
        for path in paths
        if path.suffix != ".pyc" and not path.name.startswith(".")
    }


def pip(command, *arguments):
    flags = ["--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", command, *flags, *arguments], check=True)


def install(folder):
    """Build the wheel, install it below `folder`, and return the folder that holds the package.

    It is built from a copy of the tree, because setuptools leaves files in its source, and would
    pack those of an earlier build.
    """
    source = folder / "source"
    for name in ("sparsetrain", "callbacks", "configs", "csrc", "tests", "docs"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip("wheel", "--no-build-isolation", "--wheel-dir", folder, source)
    shutil.rmtree(source)
    pip("install", "--no-compile", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def train_until_interrupted(program, run, **process_options):
    """Start training, send Ctrl-C after the first checkpoint, and return standard error."""

    def restore_sigint():
        # A test suite that was started in the background ignores SIGINT, and children inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    endless = [sys.executable, program, *TRAIN.split(), "train.steps=100000"]
    with subprocess.Popen(
        endless, stderr=subprocess.PIPE, preexec_fn=restore_sigint, **process_options
    ) as process:
        while process.poll() is None and not list(run.glob("checkpoints/*.ckpt")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGINT, errors
    return errors


def test_the_whole_chain_runs_from_the_wheel(tmp_path):
    # The wheel holds the program and the whole package, and nothing else.
    site = install(tmp_path)
    installed = {path.name for path in site.iterdir() if not path.match("sparsetrain-*.dist-info")}
    assert installed == {"bin", "sparsetrain"}
    assert [path.name for path in (site / "bin").iterdir()] == ["sparsetrain"]
    shipped = files_in(site / "sparsetrain")
    assert shipped == files_in(ROOT / "sparsetrain")
    for name in ("configs/smoke.yaml", "callbacks/loss.py", "atlas/h100.json", "csrc/spmm.cu"):
        assert Path(name) in shipped

    # Start a run with the installed program, and interrupt it.
    home = tmp_path / "home"
    home.mkdir()
    (home / "text.txt").write_bytes(Path(os.__file__).read_bytes())
    paths = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    process_options = {"cwd": home, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    first_stderr = train_until_interrupted(
        site / "bin/sparsetrain", home / "runs/first", **process_options
    )
    last_step = rows(home / "runs/first")[-1]["step"]
    assert re.search(rf"Saved.* step {last_step}\b", first_stderr)

    # Resume it, and take its model through the other commands.
    chain = CHAIN | {"resume": f"{TRAIN} train.steps={last_step + 3} optim.rewarmup_steps=3"}
    result = subprocess.run(
        [sys.executable, "-c", IN_ONE_PROCESS, json.dumps(chain)],
        capture_output=True,
        **process_options,
    )
    assert result.returncode == 0, result.stderr
    printed, modules = json.loads(result.stdout)
    assert {Path(file).is_relative_to(site) for file in modules} == {True}
    assert "warning" not in (first_stderr + result.stderr).lower()
    assert re.search(rf"from step {last_step}\b", result.stderr)
    assert column(rows(home / "runs/first"), "step") == list(range(1, last_step + 4))
    assert re.search(f"step {last_step + 3} .*runs/first.*models/first", printed["export"])
    assert re.search(r"(?i)group.* 64\b", result.stderr)
    results = {name: json.loads(printed[name]) for name, line in CHAIN.items() if "--json" in line}
    assert 1 < results["eval"]["perplexity"] < 512  # the size of the vocabulary
    assert abs(results["eval int4"]["perplexity"] / results["eval"]["perplexity"] - 1) < 0.05
    assert len(results["hessians"]["layers"]) == 14
    assert {layer["sparsity"] for layer in results["prune"]["layers"]} == {0.5}
    assert len(results["generate"]["tokens"][0]) == 4
    assert results["atlas"]["rows"]
