import re
from pathlib import Path

import pytest

from sparsetrain import UserError
from sparsetrain.config.load import flatten, load_config, presets, to_yaml
from sparsetrain.config.schema import Config, OptimSettings
from sparsetrain.training.dry_run import describe as dry_run
from sparsetrain.training.optimizer import lr_factor


def from_file(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my config.YAML").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "my config.YAML")


@pytest.mark.parametrize("name", presets())
def test_a_dry_run_is_itself_a_config_and_writes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config = load_config(name)
    printed = dry_run(config)
    assert not list(tmp_path.iterdir())
    assert from_file(tmp_path, printed) == config


@pytest.mark.parametrize(
    ("name", "millions"),
    [("0.5b", "511.7"), ("1B", "1,025.6"), ("1.5b", "1,539.4"), ("2b", "2,053.3")],
)
def test_the_papers_sizes(name, millions):
    assert f"{millions}M parameters" in dry_run(
        load_config(name, ["data.tokenizer=null", "data.vocab_size=49152"])
    )


def test_files_extend_presets_and_each_other(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: 1b\noptim: {lr: 5e-4}\nwandb:\n")
    config = from_file(
        tmp_path, "extends: base.yaml\r\n\r\ntrain:\r\n  steps: 1e3\r\n", "utf-8-sig"
    )
    assert (config.model.hidden_size, config.model.layers, config.optim.lr, config.train.steps) == (
        2048,
        18,
        5e-4,
        1000,
    )


@pytest.mark.parametrize("typed", ["2:4", "off", "no", "010", "1e3", "2026-01-02", "1_000", "é"])
def test_values_mean_what_was_typed(tmp_path, typed):
    assert from_file(tmp_path, f"wandb:\n  name: {typed}\n").wandb.name == typed
    config = load_config(
        "smoke", [f"wandb.name={typed}", f"wandb.tags=[{typed}]", f"data.path={typed}"]
    )
    assert (config.wandb.name, config.wandb.tags, config.data.path) == (typed, [typed], typed)
    assert from_file(tmp_path, to_yaml(config)) == config


def test_overrides(tmp_path):
    overrides = [
        "optim.betas.1=0.99",
        "sparsity.revive=on",
        "data.max_tokens=null",
        "data.path=[a, b c]",
    ]
    overrides += ["data.weights=3,1", "run.dir=runs/${model.ffn}", r"wandb.name=a: #b=\${c}"]
    config = load_config("smoke", overrides)
    assert (config.optim.betas, config.sparsity.revive, config.data.max_tokens) == (
        [0.9, 0.99],
        True,
        None,
    )
    assert (config.data.paths, config.data.weights) == (["a", "b c"], [3, 1])
    assert (config.run.dir, config.wandb.name) == ("runs/sparse", "a: #b=${c}")
    assert from_file(tmp_path, to_yaml(config)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1e-3", "no key optim.lrr. Did you mean optim.lr?"),
        ("trian.steps=1", "Did you mean train.steps?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("train.steps", "key=value"),
        ("train.steps=many", "Cannot set train.steps to 'many'"),
        ("train.steps=0", "train.steps must be positive"),
        ("train.micro_batch_size=3", "a divisor of train.batch_size=8"),
        ("optim.lr=nan", "optim.lr must be"),
        ("optim.betas.2=0.5", "Cannot set optim.betas.2"),
        ("sparsity.path=off", "one of auto, dense, sparse, not 'off'"),
        ("sparsity.target=256", "only 256 neurons"),
        ("model.heads=3", "model.heads must be"),
        ("data.weights=[1,2]", "2 entries, but data.path has 1"),
        ("run.dir=${nothing}", "Cannot resolve run.dir"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("smoke", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lrr: 1\n", "YAML: There is no key optim.lrr. Did you mean optim.lr?"),
        ("optim:\n  lr: 1\n  lr: 2\n", "line 3: broken YAML: lr is given twice"),
        ("optim: [\n", "broken YAML"),
        ("- a\n", "must hold sections"),
        ("extends: my config.YAML\n", "extends itself"),
        ("extends: smok\n", "Did you mean smoke?"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests deeper"),
        ("a: &a [*a]\n", "nests deeper"),
        (
            "k0: &k0 x\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i},' * 9}]\n" for i in range(9)),
            "more than the limit",
        ),
        (
            "a: [" + "1," * 500_000,
            "limit of 100,000 values",
        ),  # before the end shows that it is broken
        ("run:\n  dir: " + "${" * 2000, "limit of 32 interpolations"),
        ("optim:\n\xa0\xa0lr: 1\n", "line 2: broken YAML: it is indented with no-break spaces"),
        ("optim:\n  lr: 1\n\x1a", "line 3: YAML cannot hold the character U+001A"),
        ("#" * 2**21, "longer than the limit"),
        ("run: !!python/object:os.system {}\n", "broken YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file(tmp_path, text)


def test_a_chain_of_files_has_a_limit(tmp_path):
    for number in range(33):
        (tmp_path / f"{number}.yaml").write_text(
            f"extends: {number + 1}.yaml" if number < 32 else "train.steps: 7"
        )
    assert load_config(tmp_path / "1.yaml").train.steps == 7
    with pytest.raises(UserError, match="limit of 32 files"):
        load_config(tmp_path / "0.yaml")


def test_schedules():
    def curve(schedule):
        settings = OptimSettings(
            schedule=schedule, warmup_steps=2, decay_fraction=0.2, final_lr_fraction=0.2
        )
        return [lr_factor(settings, 10, done) for done in range(10)]

    assert curve("wsd") == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 1, 0.6, 0.2])
    assert [curve("cosine")[done] for done in (0, 1, 5, 9)] == pytest.approx([0.5, 1, 0.6, 0.2])


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert set(re.findall(r"^\| `([a-z]+\.[a-z_]+)`", page, re.MULTILINE)) == set(flatten(Config()))
