"""Loading a config: presets, YAML files, overrides, and their errors and limits."""

import itertools
import re
from pathlib import Path

import pytest

from sparsetrain import UserError
from sparsetrain.config.load import flatten, load_config, presets, to_yaml
from sparsetrain.config.schema import Config, OptimSettings
from sparsetrain.training.dry_run import describe_run as dry_run
from sparsetrain.training.schedule import lr_factor


def load_from_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my config.YAML").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "my config.YAML")


@pytest.mark.parametrize("name", presets())
def test_a_dry_run_is_itself_a_config_and_writes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config = load_config(name)
    printed = dry_run(config)
    assert not list(tmp_path.iterdir())
    assert load_from_text(tmp_path, printed) == config


@pytest.mark.parametrize(
    ("name", "millions"),
    [("0.5b", "511.7"), ("1B", "1,025.6"), ("1.5b", "1,539.4"), ("2b", "2,053.3")],
)
def test_presets_have_the_parameter_counts_of_the_twell_paper(name, millions):
    config = load_config(name, ["data.tokenizer=null", "data.vocab_size=49152"])
    assert f"{millions}M parameters" in dry_run(config)


def test_files_extend_presets_and_each_other(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: 1b\noptim: {lr: 5e-4}\nwandb:\n")
    text = "extends: base.yaml\r\n\r\ntrain:\r\n  steps: 1e3\r\n"
    config = load_from_text(tmp_path, text, "utf-8-sig")
    assert config.model.hidden_size == 2048  # from 0.5b, which 1b extends
    assert config.model.layers == 18
    assert config.optim.lr == 5e-4
    assert config.train.steps == 1000


def test_aliases_repeat_a_value_and_null_unsets_one(tmp_path):
    text = "extends: smoke\nrun: {log_every: &n 7, save_every: *n}\ndata: {max_tokens: null}\n"
    config = load_from_text(tmp_path, text)
    assert config.run.log_every == config.run.save_every == 7
    assert config.data.max_tokens is None


@pytest.mark.parametrize("typed", ["2:4", "off", "no", "010", "1e3", "2026-01-02", "1_000", "é"])
def test_values_stay_as_they_were_typed(tmp_path, typed):
    assert load_from_text(tmp_path, f"wandb:\n  name: {typed}\n").wandb.name == typed
    config = load_config(
        "smoke", [f"wandb.name={typed}", f"wandb.tags=[{typed}]", f"data.path={typed}"]
    )
    assert (config.wandb.name, config.wandb.tags, config.data.path) == (typed, [typed], typed)
    assert load_from_text(tmp_path, to_yaml(config)) == config


def test_overrides(tmp_path):
    overrides = [
        "optim.betas.1=0.99",
        "sparsity.revive=on",
        "data.max_tokens=null",
        "data.path=[a, b c]",
        "data.weights=3,1",
        "run.dir=runs/${model.ffn}",
        r"wandb.name=a: #b=\${c}",
    ]
    config = load_config("smoke", overrides)
    assert config.optim.betas == [0.9, 0.99]
    assert config.sparsity.revive is True
    assert config.data.max_tokens is None
    assert config.data.paths == ["a", "b c"]
    assert config.data.weights == [3, 1]
    assert config.run.dir == "runs/sparse"
    assert config.wandb.name == "a: #b=${c}"
    assert load_from_text(tmp_path, to_yaml(config)) == config


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("optim.lrr=1e-3", r"optim\.lrr.* optim\.lr\?"),
        ("trian.steps=1", r"trian\.steps.* train\.steps\?"),
        ("lr=1", r" lr\b.* optim\.lr\?"),
        ("train.steps", "key=value"),
        ("train.steps=many", r"train\.steps .*'many'"),
        ("train.steps=0", r"train\.steps .*positive"),
        ("train.micro_batch_size=3", r"micro_batch_size.*train\.batch_size=8"),
        ("optim.lr=nan", r"optim\.lr .*nan"),
        ("optim.betas.2=0.5", r"set optim\.betas\.2"),
        ("sparsity.path=off", "auto, dense, sparse.*'off'"),
        ("sparsity.target=256", "256 neurons"),
        ("model.activation=silu", r"model\.activation .*relu, relu2.*'silu'"),
        ("model.heads=3", r"model\.heads .*\b3\b"),
        ("data.weights=[1,2]", r"data\.weights .*2.*data\.path .*1"),
        ("run.dir=${nothing}", r"run\.dir.*nothing"),
    ],
)
def test_bad_overrides(override, pattern):
    with pytest.raises(UserError, match=pattern):
        load_config("smoke", [override])


def test_qk_norm_needs_a_gate_only_where_the_keys_build_the_model():
    with pytest.raises(UserError, match=r"gated=false.*qk_norm=false"):
        load_config("0.5b-normuon", ["model.gated=false"])
    assert not load_config("0.5b-normuon", ["model.gated=false", "model.config=a"]).model.gated


# Ten short lines whose aliases expand to 9^9 values.
NESTED_ALIASES = "k0: &k0 x\n" + "".join(
    f"k{level + 1}: &k{level + 1} [{f'*k{level},' * 9}]\n" for level in range(9)
)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("optim:\n  lrr: 1\n", r"config\.YAML: .*optim\.lrr.* optim\.lr\?"),
        ("optim:\n  lr: 1\n  lr: 2\n", "line 3: .*lr .*twice"),
        ("optim: [\n", "line 2: broken YAML"),
        ("- a\n", "sections"),
        ("extends: my config.YAML\n", "extends itself"),
        ("extends: smok\n", r"smok .*smoke\?"),
        ("a: " + "[" * 5000 + "]" * 5000, "16 levels"),
        ("a: &a [*a]\n", "16 levels"),
        (NESTED_ALIASES, "100,000 values"),
        # The limit must stop the parser before it finds that the list is never closed.
        ("a: [" + "1," * 500_000, "100,000 values"),
        ("run:\n  dir: " + "${" * 2000, "32 interpolations"),
        ("optim:\n\xa0\xa0lr: 1\n", "line 2: .*no-break spaces"),
        ("optim:\n  lr: 1\n\x1a", r"line 3: .*U\+001A"),
        ("#" * 2**21, "1,048,576 characters"),
        ("train:\n  compile: !!bool x\n", "line 2: .*!!bool"),
        ("run: {seed: !!int ''}", "line 1: .*!!int"),
        ("run: {dir: !!timestamp x}", "line 1: .*!!timestamp"),
        ("run: !!map x", "line 1: .*mapping"),
        ("run: !!set [a]", "line 1: .*mapping"),
        ("run: !!python/object:os.system {}\n", "broken YAML.*python/object"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(tmp_path, text, pattern):
    with pytest.raises(UserError, match=pattern):
        load_from_text(tmp_path, text)


def test_a_chain_of_extends_has_a_limit(tmp_path):
    for number in range(32):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    (tmp_path / "32.yaml").write_text("train.steps: 7")
    assert load_config(tmp_path / "1.yaml").train.steps == 7
    with pytest.raises(UserError, match="32 files"):
        load_config(tmp_path / "0.yaml")


def test_learning_rate_schedules():
    def curve(schedule):
        settings = OptimSettings(
            schedule=schedule, warmup_steps=2, decay_fraction=0.2, final_lr_fraction=0.2
        )
        return [lr_factor(settings, 10, done) for done in range(10)]

    assert curve("wsd") == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 1, 0.6, 0.2])
    assert [curve("cosine")[done] for done in (0, 1, 5, 9)] == pytest.approx([0.5, 1, 0.6, 0.2])


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/config.md").read_text()
    assert set(re.findall(r"^\| `([a-z]+\.[a-z0-9_]+)`", page, re.MULTILINE)) == set(
        flatten(Config())
    )


def test_interpolations_that_multiply_are_refused_before_they_expand():
    keys = ["run.dir", "data.text_field", "data.tokenizer", "data.cache_dir", "wandb.project"]
    keys += ["wandb.name", "wandb.entity", "model.config"]
    chain = [f"{key}=" + f"${{{earlier}}}" * 30 for earlier, key in itertools.pairwise(keys)]
    assert len(load_config("smoke", chain[:2]).data.tokenizer) == 900 * len("runs/smoke")
    items = ["a", *(f"'{f'${{wandb.tags[{index}]}}' * 30}'" for index in range(9))]
    for overrides in (chain, [f"wandb.tags=[{', '.join(items)}]"]):
        with pytest.raises(UserError, match=r"wandb\..*1,048,576 characters"):
            load_config("smoke", overrides)


@pytest.mark.parametrize("key", ["data.path", "run.dir"])
def test_a_name_that_is_not_utf8_is_refused(key):
    with pytest.raises(UserError, match=f"{key} .*caf.*UTF-8"):
        load_config("smoke", [f"{key}=caf\udce9.txt"])
