"""`generate --chat`: single messages and conversations, against stock `transformers`."""

import pytest
from generation_cases import chat_tokenizer, pruned_model, stock_answer
from models.tiny import EOS_TOKEN, tiny_tokenizer
from tokenizers import processors
from typer.testing import CliRunner

import sparsetrain
from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.inference import generate as generate_module
from sparsetrain.inference.decoder import make_decoder
from sparsetrain.inference.request import make_request

SYSTEM = {"role": "system", "content": "dog"}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def model():
    return pruned_model(activation="relu", sparsity=0, max_position_embeddings=96)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    path = tmp_path_factory.mktemp("chat")
    model.save_pretrained(path)
    chat_tokenizer().save_pretrained(path)
    return path


def chat(folder, lines, *arguments):
    command = ["generate", str(folder), "--chat", "--device", "cpu", *map(str, arguments)]
    return CliRunner().invoke(app, command, input=lines, catch_exceptions=False)


def stock_conversation(model, messages, new_tokens, kept_turns):
    """Return the output for these messages, if each is answered after the latest few turns."""
    turns = []
    output = ""
    for message in messages:
        history = [SYSTEM, *turns[-2 * kept_turns :], user(message)]
        answer = stock_answer(model, chat_tokenizer(), history, new_tokens)
        turns += [user(message), {"role": "assistant", "content": answer}]
        output += f"{answer}\n"
    return output.encode()


def test_each_prompt_goes_through_the_template(model, folder):
    prompts = ["The quick brown fox", "cafés"]
    expected = [stock_answer(model, chat_tokenizer(), [SYSTEM, user(p)], 6) for p in prompts]
    result = sparsetrain.generate(folder, prompts, max_new_tokens=6, chat=True, system="dog")
    assert result.texts == expected
    printed = chat(folder, "", "--prompt", "cafés", "--system", "dog", "--max-new-tokens", 6)
    assert printed.stdout == f"{expected[1]}\n"


def test_a_chat_gets_only_the_bos_that_its_template_writes(model):
    tokenizer = chat_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{EOS_TOKEN} $A", special_tokens=[(EOS_TOKEN, 0)]
    )
    for start in ("", EOS_TOKEN):
        tokenizer.chat_template = start + "{{ messages[0].content }}"
        (ids,) = make_request("dog", 1, tokenizer, model.config, chat=[]).prompts
        assert tokenizer.decode(ids) == f"{start}dog"


def test_a_conversation_remembers_and_keeps_its_decoder(model, folder, monkeypatch):
    lengths = []

    def record(model, batch, length, *options):
        lengths.append(length)
        return make_decoder(model, batch, length, *options)

    monkeypatch.setattr(generate_module, "make_decoder", record)
    result = chat(
        folder, "\ufefffox\n\n dog\r\nstop\nThe", "--system", "dog", "--max-new-tokens", 2
    )
    assert result.stdout_bytes == stock_conversation(model, ["fox", "dog", "stop", "The"], 2, 9)
    assert len(lengths) < 4


def test_a_full_context_forgets_the_oldest_turns_but_not_the_system_message(model, folder, caplog):
    messages = [letter * 26 for letter in "XYZQ"]  # Two fit, with one answer.
    result = chat(folder, "\n".join(messages), "--system", "dog", "--max-new-tokens", 3)
    assert result.stdout_bytes == stock_conversation(model, messages, 3, kept_turns=1)
    assert caplog.text.count("oldest 1 ") == 2


def test_a_seed_repeats_a_conversation(folder):
    options = ["--temperature", 1, "--max-new-tokens", 4, "--seed"]
    first, again, other = (chat(folder, "a\nb", *options, seed).stdout for seed in (1, 1, 5))
    assert first == again != other


@pytest.mark.parametrize(
    ("line", "pattern"), [("X" * 100, "context length is 96"), (b"caf\xe9\n", "UTF-8")]
)
def test_a_piped_message_that_cannot_be_answered_is_an_error(folder, line, pattern):
    with pytest.raises(UserError, match=pattern):
        chat(folder, line)


@pytest.mark.parametrize(
    ("template", "arguments", "pattern"),
    [
        (None, [], "no chat template"),
        (None, ["--prompt", "a"], "no chat template"),
        ("{{ raise_exception('No system role') }}", ["--system", "a"], "No system role"),
        ("a", ["--max-new-tokens", 500], "not 500"),
        ("a", ["--prompt", ""], "empty"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(
    tmp_path, model, template, arguments, pattern
):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=pattern):
        chat(tmp_path, "", *arguments)


def test_flags_that_do_not_go_together(folder):
    assert "--prompt" in chat(folder, "", "--json").stderr
    assert "--chat" in CliRunner().invoke(app, ["generate", str(folder)]).stderr
    with pytest.raises(UserError, match="chat=True"):
        sparsetrain.generate(folder, "a", system="dog")
