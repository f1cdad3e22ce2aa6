"""A new user's walk, through the built wheel and away from the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from training_cases import column, rows

ROOT = Path(__file__).parents[1]
TRAIN = "train smoke data.path=text.txt run.dir=runs/first train.accelerator=cpu"
SMALL = "--data text.txt --samples 4 --device cpu"
CHAIN = {
    "resume": TRAIN,
    "export": "export runs/first --out models/first",
    "eval": f"eval models/first {SMALL} --json",
    "hessians": f"hessians models/first {SMALL} --out hessians --json",
    "quantize": f"quantize models/first {SMALL} --hessians hessians --out models/int4 --eval-samples 2",
    "eval int4": f"eval models/int4 {SMALL} --json",
    "prune": f"prune models/first {SMALL} --out models/half --eval-samples 2 --json",
    "generate": "generate models/half --prompt The --max-new-tokens 4 --ignore-end --pack --device cpu --json",
    "atlas": "atlas --json",
}
# The commands share a process, since its imports take longer than all of them.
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
files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "sparsetrain"]
print(json.dumps([printed, files]))
"""


def files_in(folder):
    """Through the links to callbacks/, configs/ and csrc/."""
    found = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
    return {
        path.relative_to(folder)
        for path in found
        if path.suffix != ".pyc" and not path.name.startswith(".")
    }


def pip(command, *arguments):
    alone = "--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check", "--quiet"
    subprocess.run([sys.executable, "-m", "pip", command, *alone, *arguments], check=True)


def install(folder):
    """Built from a copy, since setuptools leaves files in its source, and packs those of an earlier build."""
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


def interrupt(program, run, **where):
    def reset():  # a suite started in the background passes on an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    endless = [sys.executable, program, *TRAIN.split(), "train.steps=100000"]
    with subprocess.Popen(endless, stderr=subprocess.PIPE, preexec_fn=reset, **where) as process:
        while process.poll() is None and not list(run.glob("checkpoints/*.ckpt")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGINT, errors
    return errors


def test_the_whole_chain_runs_from_the_wheel(tmp_path):
    site, home = install(tmp_path), tmp_path / "home"
    assert {path.name for path in site.iterdir() if not path.match("sparsetrain-*.dist-info")} == {
        "bin",
        "sparsetrain",
    }
    assert [path.name for path in (site / "bin").iterdir()] == ["sparsetrain"]
    shipped = files_in(site / "sparsetrain")
    assert shipped == files_in(ROOT / "sparsetrain")
    assert {
        *map(Path, ("configs/smoke.yaml", "callbacks/loss.py", "atlas/h100.json", "csrc/spmm.cu"))
    } <= shipped

    home.mkdir()
    (home / "text.txt").write_bytes(Path(os.__file__).read_bytes())
    paths = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    where = {"cwd": home, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    told = interrupt(site / "bin/sparsetrain", home / "runs/first", **where)
    stopped = rows(home / "runs/first")[-1]["step"]
    assert f"Saved step {stopped} and stopped. Repeat the command" in told

    chain = CHAIN | {"resume": f"{TRAIN} train.steps={stopped + 3}"}
    done = subprocess.run(
        [sys.executable, "-c", IN_ONE_PROCESS, json.dumps(chain)], capture_output=True, **where
    )
    assert done.returncode == 0, done.stderr
    printed, modules = json.loads(done.stdout)
    assert {Path(file).is_relative_to(site) for file in modules} == {True}
    assert "warning" not in (told + done.stderr).lower()
    assert f"Continuing from step {stopped}." in done.stderr
    assert column(rows(home / "runs/first"), "step") == list(range(1, stopped + 4))
    assert f"Wrote step {stopped + 3} of runs/first to models/first" in printed["export"]
    assert "Groups have 64 inputs" in done.stderr
    results = {name: json.loads(printed[name]) for name, line in CHAIN.items() if "--json" in line}
    assert 1 < results["eval"]["perplexity"] < 512  # the size of the vocabulary
    assert abs(results["eval int4"]["perplexity"] / results["eval"]["perplexity"] - 1) < 0.05
    assert len(results["hessians"]["layers"]) == 14
    assert {layer["sparsity"] for layer in results["prune"]["layers"]} == {0.5}
    assert len(results["generate"]["tokens"][0]) == 4
    assert results["atlas"]["rows"]
