"""`generate`, in Python and on the command line, against stock `transformers`."""

import copy
import json
import warnings

import pytest
import tokenizers
import torch
from generation_cases import PROMPTS, pruned_model, stock_tokens
from models.tiny import tiny_tokenizer
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import FallbackWarning, UserError
from sparsetrain.cli.main import app
from sparsetrain.inference.continuation import Continuation

FAMILIES = {
    "llama": {},
    "relu": {"activation": "relu", "sparsity": 0},
    "arcee": {"family": "arcee", "activation": "relu", "sparsity": 0},
    "qwen2": {"family": "qwen2"},
    "sliding window": {"family": "mistral", "sliding_window": 4},
    "gpt2": {"family": "gpt2"},
    "opt": {"family": "opt", "activation": "relu", "spare": ("fc",)},
    "experts": {"family": "mixtral", "num_local_experts": 4},
}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    path = tmp_path_factory.mktemp("pruned")
    for part in (pruned_model(), tokenizer):
        part.save_pretrained(path)
    return path


def command(*arguments):
    return CliRunner().invoke(
        app, ["generate", *map(str, arguments), "--device", "cpu"], catch_exceptions=False
    )


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("case", FAMILIES)
def test_greedy_output_is_stock(case, tokenizer):
    model = pruned_model(**FAMILIES[case])
    wanted = stock_tokens(model, tokenizer, PROMPTS, 8)
    sparsetrain.pack(model)
    result = sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=8)
    assert (result.tokens, result.loop) == (wanted, "static cache")
    assert result.texts == tokenizer.batch_decode(wanted, skip_special_tokens=True)
    assert ("fired rows (torch)" in result.kernels.values()) == (case in ("relu", "arcee", "opt"))


@pytest.mark.parametrize("family", ["mamba", "bloom", "moshi"])
def test_a_model_without_a_static_cache_falls_back_visibly(family, tokenizer):
    model = pruned_model(family, num_key_value_heads=2)
    wanted, pieces = stock_tokens(model, tokenizer, PROMPTS[:1], 5), []
    model.generation_config.num_beams = 2
    with pytest.warns(FallbackWarning, match="without a static cache"):
        result = sparsetrain.generate(
            model,
            PROMPTS[0],
            tokenizer=tokenizer,
            max_new_tokens=5,
            stream=lambda _, text: pieces.append(text),
        )
    assert (result.tokens, result.loop, result.texts) == (
        wanted,
        "transformers' own loop",
        ["".join(pieces)],
    )


def test_the_model_is_left_as_it_was(tokenizer):
    model = pruned_model(attention_dropout=0.9)
    wanted, config = stock_tokens(model, tokenizer, PROMPTS, 4), copy.deepcopy(model.config)
    assert (
        sparsetrain.generate(model.train(), PROMPTS, tokenizer=tokenizer, max_new_tokens=4).tokens
        == wanted
    )
    assert model.config == config
    assert all(module.training for module in model.modules())


def test_each_prompt_stops_at_its_own_end_token(tokenizer):
    model = pruned_model()
    free = stock_tokens(model, tokenizer, PROMPTS, 8)
    model.generation_config.eos_token_id = [free[0][2], free[1][0], free[2][4]]
    steps = []
    model.lm_head.register_forward_hook(lambda *_: steps.append(1))
    result = sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=30)
    assert len(steps) < 10
    assert (result.tokens, result.ended) == (stock_tokens(model, tokenizer, PROMPTS, 8), [True] * 3)
    assert result.texts == [tokenizer.decode(row[:-1]) for row in result.tokens]
    assert (
        sparsetrain.generate(
            model, PROMPTS, tokenizer=tokenizer, max_new_tokens=8, ignore_end=True
        ).tokens
        == free
    )


@pytest.mark.parametrize(
    "options", [{"temperature": 2}, {"top_k": 5}, {"temperature": 0.7, "top_k": 50, "top_p": 0.8}]
)
def test_sampling_is_stock_and_follows_its_seed(options, tokenizer):
    model = pruned_model()
    torch.manual_seed(7)
    as_stock = {"top_k": 0} | options | {"temperature": float(options.get("temperature", 1))}
    wanted, state = (
        stock_tokens(model, tokenizer, PROMPTS[:1], 10, do_sample=True, **as_stock),
        torch.get_rng_state(),
    )
    drawn = [
        sparsetrain.generate(
            model, PROMPTS[0], tokenizer=tokenizer, max_new_tokens=10, seed=seed, **options
        ).tokens
        for seed in (7, 8)
    ]
    assert drawn[0] == wanted != drawn[1]
    assert torch.equal(torch.get_rng_state(), state)


def byte_fallback_tokenizer():
    """As Llama 2's: a text's first space is dropped, and a run of bytes is valid as a whole or not at all."""
    words = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [])
    )
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def streamed(tokenizer, prompt, tokens):
    pieces = []
    row = Continuation(tokenizer, prompt, set(), pieces.append)
    for token in tokens:
        row.add(token)
    row.finish()
    assert "".join(pieces) == row.text
    return pieces


def test_a_stream_gives_whole_characters_as_soon_as_they_are_known(tokenizer):
    prompt, ids = tokenizer(["日本語" * 9, "🙂語 é"])["input_ids"]
    assert streamed(tokenizer, prompt, ids)[:2] == ["🙂", "語"]
    assert streamed(tokenizer, prompt, ids[:5]) == ["🙂", "\ufffd"]
    fallback, smile = byte_fallback_tokenizer(), [2 + byte for byte in "🙂".encode()]
    assert streamed(fallback, [0, *smile * 5], [1, *smile, 0]) == [" b", "🙂", " a"]
    assert "".join(streamed(fallback, [0], [*smile, 2 + 0xFF, 1, 0])) == "🙂\ufffd b a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ""}, "The prompt is empty"),
        ({"prompts": ["a", ""]}, "Prompt 2 is empty"),
        ({"prompts": []}, "at least one"),
        ({"prompts": [[1, 2]]}, "must be a string"),
        ({"prompts": "a\udcff"}, "not valid UTF-8"),
        ({"prompts": "§" * 40}, "has 80 token.*, and the model's context length is 64"),
        ({"prompts": "§" * 30, "max_new_tokens": 5}, "room for 4 new tokens"),
        ({"max_new_tokens": 0}, "new tokens must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 0}, "Top-k must be"),
        ({"top_p": 1.5}, "Top-p must be"),
        ({"seed": -1}, "seed must be"),
        ({"stream": True}, "stream must be"),
    ],
)
def test_a_bad_request_is_refused_before_the_weights_are_read(
    options, message, tokenizer, tmp_path
):
    for part in (pruned_model().config, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        sparsetrain.generate(tmp_path, **{"prompts": "a"} | options)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}])
def test_an_overflow_is_no_end_of_text(options, tokenizer):
    model = pruned_model().half()
    model.model.layers[0].mlp.up_proj.weight.data.fill_(6e4)
    with pytest.raises(UserError, match=r"NaN or infinite.*try bf16"):
        sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=2, **options)


def test_by_default_only_large_products_are_packed(folder, monkeypatch):
    monkeypatch.setattr("sparsetrain.inference.api.kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr("sparsetrain.atlas.formats._WEIGHTS_PER_US", 50)
    with pytest.warns(FallbackWarning, match="2 pruned layers .* too small"):
        kernels = sparsetrain.generate(folder, "dog", max_new_tokens=2).kernels
    assert {name.rpartition(".")[2] for name, kernel in kernels.items() if "dense" in kernel} == {
        "o_proj",
        "lm_head",
    }


def test_by_default_it_stops_where_the_context_ends(tokenizer):
    result = sparsetrain.generate(
        pruned_model("gpt2"), "§" * 30, tokenizer=tokenizer, ignore_end=True
    )
    assert (len(result.tokens[0]), result.ended) == (4, [False])


def test_the_command_prints_the_text_alone(folder, tokenizer):
    wanted = tokenizer.batch_decode(stock_tokens(pruned_model(), tokenizer, PROMPTS[:2], 6))
    with pytest.warns(FallbackWarning, match="pruned layers .* run dense"):
        done = command(folder, "--prompt", PROMPTS[0], "--max-new-tokens", 6)
    assert done.stdout_bytes.decode() == f"{wanted[0]}\n"
    assert "tokens/s" in done.stderr
    assert "dense: it is outside the blocks [lm_head]" in done.stderr
    both = [folder, "--prompt", PROMPTS[0], "--prompt", PROMPTS[1], "--max-new-tokens", 6]
    assert command(*both, "--pack").stdout_bytes.decode() == f"{wanted[0]}\n{wanted[1]}\n"
    for flag, kernel in [
        ("--pack", "unpacked in plain torch"),
        ("--no-pack", "dense: packing is turned off"),
    ]:
        found = json.loads(command(*both, flag, "--json").stdout)
        assert (found["texts"], found["kernels"]["model.layers.1.self_attn.k_proj"]) == (
            wanted,
            kernel,
        )


def test_a_model_that_is_not_pruned_runs_dense_and_says_so(
    tmp_path, tokenizer, caplog, monkeypatch
):
    for part in (model := pruned_model(sparsity=0), tokenizer):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr("sparsetrain.inference.api.log.handlers", [caplog.handler])
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        found = json.loads(
            command(tmp_path, "--prompt", "dog", "--max-new-tokens", 3, "--json").stdout
        )
    assert found["tokens"] == stock_tokens(model, tokenizer, ["dog"], 3)
    assert "so it runs dense" in caplog.text
    with pytest.raises(UserError, match="is not pruned"):
        command(tmp_path, "--prompt", "dog", "--pack")
