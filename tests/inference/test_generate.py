"""`generate`, in Python and on the command line, against stock `transformers`."""

import copy
import json
import re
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
from sparsetrain.inference.packing import prepare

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
def pruned_folder(tmp_path_factory, tokenizer):
    path = tmp_path_factory.mktemp("pruned")
    pruned_model().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def run_command(*arguments):
    command = ["generate", *map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("case", FAMILIES)
def test_greedy_output_equals_stock(case, tokenizer):
    model = pruned_model(**FAMILIES[case])
    expected = stock_tokens(model, tokenizer, PROMPTS, 8)
    sparsetrain.pack(model)
    result = sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=8)
    assert result.tokens == expected
    assert result.loop == "static cache"
    assert result.texts == tokenizer.batch_decode(expected, skip_special_tokens=True)
    has_sparse_ffn = case in ("relu", "arcee", "opt")
    assert ("fired rows (torch)" in result.kernels.values()) == has_sparse_ffn


@pytest.mark.parametrize("family", ["mamba", "bloom", "moshi"])
def test_a_model_without_a_static_kv_cache_falls_back_with_a_warning(family, tokenizer):
    model = pruned_model(family, num_key_value_heads=2)
    expected = stock_tokens(model, tokenizer, PROMPTS[:1], 5)
    model.generation_config.num_beams = 2  # This must be ignored.
    pieces = []
    may_use_cudnn = set()
    model.lm_head.register_forward_hook(
        lambda *_: may_use_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    with pytest.warns(FallbackWarning, match="static KV cache"):
        result = sparsetrain.generate(
            model,
            PROMPTS[0],
            tokenizer=tokenizer,
            max_new_tokens=5,
            stream=lambda _, text: pieces.append(text),
        )
    assert result.tokens == expected
    assert result.loop == "transformers' own loop"
    assert may_use_cudnn == {False}
    assert result.texts == ["".join(pieces)]


def test_the_model_is_left_as_it_was(tokenizer):
    model = pruned_model(attention_dropout=0.9)
    expected = stock_tokens(model, tokenizer, PROMPTS, 4)
    config_before = copy.deepcopy(model.config)
    result = sparsetrain.generate(model.train(), PROMPTS, tokenizer=tokenizer, max_new_tokens=4)
    assert result.tokens == expected
    assert model.config == config_before
    assert all(module.training for module in model.modules())


def test_each_prompt_stops_at_its_own_eos_token(tokenizer):
    model = pruned_model()
    unstopped = stock_tokens(model, tokenizer, PROMPTS, 8)
    model.generation_config.eos_token_id = [unstopped[0][2], unstopped[1][0], unstopped[2][4]]
    forward_passes = []
    model.lm_head.register_forward_hook(lambda *_: forward_passes.append(1))
    result = sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=30)
    assert len(forward_passes) < 10
    assert result.tokens == stock_tokens(model, tokenizer, PROMPTS, 8)
    assert result.ended == [True] * 3
    assert result.texts == [tokenizer.decode(row[:-1]) for row in result.tokens]

    ignoring_eos = sparsetrain.generate(
        model, PROMPTS, tokenizer=tokenizer, max_new_tokens=8, ignore_end=True
    )
    assert ignoring_eos.tokens == unstopped


@pytest.mark.parametrize(
    "options", [{"temperature": 2}, {"top_k": 5}, {"temperature": 0.7, "top_k": 50, "top_p": 0.8}]
)
def test_sampling_equals_stock_and_follows_its_seed(options, tokenizer):
    model = pruned_model()
    # `transformers` has a default top-k, and takes only a float as the temperature.
    stock_options = {"top_k": 0} | options | {"temperature": float(options.get("temperature", 1))}
    torch.manual_seed(7)
    expected = stock_tokens(model, tokenizer, PROMPTS[:1], 10, do_sample=True, **stock_options)
    rng_state = torch.get_rng_state()

    def sample(seed):
        return sparsetrain.generate(
            model, PROMPTS[0], tokenizer=tokenizer, max_new_tokens=10, seed=seed, **options
        ).tokens

    assert sample(7) == expected != sample(8)
    assert torch.equal(torch.get_rng_state(), rng_state)


def byte_fallback_tokenizer():
    """Return a tokenizer like Llama 2's, whose tokens are "▁a", "▁b" and then the 256 bytes.

    It drops the first space of a text, and a run of bytes is valid as a whole or not at all.
    """
    words = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Sequence(
        [
            tokenizers.decoders.Replace("▁", " "),
            tokenizers.decoders.ByteFallback(),
            tokenizers.decoders.Fuse(),
            tokenizers.decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def streamed_pieces(tokenizer, prompt, tokens):
    pieces = []
    continuation = Continuation(tokenizer, prompt, eos_ids=set(), stream=pieces.append)
    for token in tokens:
        continuation.add(token)
    continuation.flush()
    assert "".join(pieces) == continuation.text
    return pieces


def test_a_stream_gives_whole_characters_as_soon_as_they_are_known(tokenizer):
    prompt, ids = tokenizer(["日本語" * 9, "🙂語 é"])["input_ids"]
    assert streamed_pieces(tokenizer, prompt, ids)[:2] == ["🙂", "語"]
    assert streamed_pieces(tokenizer, prompt, ids[:5]) == ["🙂", "\ufffd"]

    fallback = byte_fallback_tokenizer()
    a, b, first_byte = range(3)
    smile = [first_byte + byte for byte in "🙂".encode()]
    stray_byte = first_byte + 0xFF
    assert streamed_pieces(fallback, [a, *smile * 5], [b, *smile, a]) == [" b", "🙂", " a"]
    assert "".join(streamed_pieces(fallback, [a], [*smile, stray_byte, b, a])) == "🙂\ufffd b a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ""}, "prompt is empty"),
        ({"prompts": ["a", ""]}, "Prompt 2 is empty"),
        ({"prompts": []}, "at least one"),
        ({"prompts": [[1, 2]]}, "string, not a list"),
        ({"prompts": "a\udcff"}, "UTF-8"),
        ({"prompts": "§" * 40}, "80 token.*context.* 64"),
        ({"prompts": "§" * 30, "max_new_tokens": 5}, "4 new tokens, not 5"),
        ({"max_new_tokens": 0}, "new tokens.* not 0"),
        ({"temperature": float("nan")}, "temperature.* not nan"),
        ({"top_k": 0}, "Top-k.* not 0"),
        ({"top_p": 1.5}, "Top-p.* not 1.5"),
        ({"seed": -1}, "seed.* not -1"),
        ({"stream": True}, "stream.* function"),
    ],
)
def test_a_bad_request_is_refused_before_the_weights_are_read(
    options, message, tokenizer, tmp_path
):
    pruned_model().config.save_pretrained(tmp_path)  # The folder has no weights.
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        sparsetrain.generate(tmp_path, **{"prompts": "a"} | options)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}])
def test_an_overflow_is_an_error_and_not_an_eos(options, tokenizer):
    model = pruned_model().half()
    model.model.layers[0].mlp.up_proj.weight.data.fill_(6e4)
    with pytest.raises(UserError, match=r"NaN.*bf16"):
        sparsetrain.generate(model, PROMPTS, tokenizer=tokenizer, max_new_tokens=2, **options)


def test_by_default_only_large_matmuls_are_packed(pruned_folder, monkeypatch):
    monkeypatch.setattr(prepare, "kernel_unsupported_reason", lambda *_: None)
    # With memory this slow, all of the tiny model's matmuls but the smallest gain from packing.
    monkeypatch.setattr("sparsetrain.atlas.formats._DENSE_WEIGHTS_PER_US", 50)
    with pytest.warns(FallbackWarning, match="2 pruned layers .* too small"):
        kernels = sparsetrain.generate(pruned_folder, "dog", max_new_tokens=2).kernels
    dense = {name.rpartition(".")[2] for name, kernel in kernels.items() if "dense" in kernel}
    assert dense == {"o_proj", "lm_head"}


def test_by_default_it_stops_where_the_context_ends(tokenizer):
    model = pruned_model("gpt2")
    prompt = "§" * 30  # 60 tokens, in a context of 64
    result = sparsetrain.generate(model, prompt, tokenizer=tokenizer, ignore_end=True)
    assert len(result.tokens[0]) == 4
    assert result.ended == [False]


def test_the_command_prints_only_the_text_to_stdout(pruned_folder, tokenizer):
    texts = tokenizer.batch_decode(stock_tokens(pruned_model(), tokenizer, PROMPTS[:2], 6))
    one_prompt = [pruned_folder, "--prompt", PROMPTS[0], "--max-new-tokens", 6]
    with pytest.warns(FallbackWarning, match="pruned layers .* dense"):
        result = run_command(*one_prompt)
    assert result.stdout_bytes.decode() == f"{texts[0]}\n"
    assert "tokens/s" in result.stderr
    assert re.search(r"dense: .*outside.*\[lm_head\]", result.stderr)

    two_prompts = [*one_prompt, "--prompt", PROMPTS[1]]
    assert run_command(*two_prompts, "--pack").stdout_bytes.decode() == f"{texts[0]}\n{texts[1]}\n"
    for flag, kernel in [
        ("--pack", "unpacked in plain torch"),
        ("--no-pack", "dense: packing is turned off"),
    ]:
        output = json.loads(run_command(*two_prompts, flag, "--json").stdout)
        assert output["texts"] == texts
        assert output["kernels"]["model.layers.1.self_attn.k_proj"] == kernel


def test_a_model_that_is_not_pruned_runs_dense_and_says_so(
    tmp_path, tokenizer, caplog, monkeypatch
):
    model = pruned_model(sparsity=0)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(prepare.log, "handlers", [caplog.handler])
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        result = run_command(tmp_path, "--prompt", "dog", "--max-new-tokens", 3, "--json")
    assert json.loads(result.stdout)["tokens"] == stock_tokens(model, tokenizer, ["dog"], 3)
    assert "runs dense" in caplog.text
    with pytest.raises(UserError, match="not pruned"):
        run_command(tmp_path, "--prompt", "dog", "--pack")
