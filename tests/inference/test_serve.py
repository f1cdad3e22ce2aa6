"""`serve`, through the official `openai` client, against stock `transformers`."""

import contextlib
import http.client
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest
import torch
from generation_cases import PROMPTS, chat_tokenizer, pruned_model, stock_answer, stock_tokens
from models.tiny import TEXT, tiny_tokenizer
from transformers import LlamaConfig
from typer.testing import CliRunner

from sparsetrain import FallbackWarning, UserError
from sparsetrain.cli.main import app
from sparsetrain.models.skeleton import build_skeleton
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear

openai = pytest.importorskip("openai")

from sparsetrain.inference.serving import engine, gpu_settings  # noqa: E402
from sparsetrain.inference.serving.server import ModelServer, ServerOptions, open_server  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client's.
KEY = "secret"
CONTEXT = 4096
CHAT = [{"role": "system", "content": "dog"}, {"role": "user", "content": "The quick brown fox"}]


def save(folder, tokenizer=None, **changes):
    model = pruned_model(max_position_embeddings=CONTEXT, **changes)
    model.save_pretrained(folder)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
    return model


@contextlib.contextmanager
def running(folder, **options):
    """Yield a server on a free port of 127.0.0.1, with its `client` and how it ended."""
    defaults = {"api_key": KEY, "name": "tiny", "device": "cpu", "pack": "never"}
    with (
        open_server(str(folder), ServerOptions(**defaults | options)) as server,
        ThreadPoolExecutor(1) as thread,
        openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0, timeout=60) as client,
    ):
        server.client = client
        server.outcome = thread.submit(server.answer_requests)
        try:
            yield server
        finally:
            server.should_exit = True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def model(folder):
    return save(folder, activation="relu", spare=("q_proj", "k_proj", "v_proj"))


@pytest.fixture(scope="module")
def server(folder, model):
    with running(folder, pack="always") as server:
        yield server


def stock_text(model, prompt, new_tokens):
    (tokens,) = stock_tokens(model, tiny_tokenizer(), [prompt], new_tokens)
    return tiny_tokenizer().decode(tokens, skip_special_tokens=True)


def complete(server, prompt=PROMPTS[0], **options):
    defaults = {"model": "tiny", "temperature": 0, "max_tokens": 12}
    return server.client.completions.create(prompt=prompt, **defaults | options)


def connect(server):
    return contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60))


def send(connection, body, path="/v1/completions", **headers):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body, headers)


def post(server, *arguments, **headers):
    with connect(server) as connection:
        send(connection, *arguments, **headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def served_model(server):
    return server.served.engine.manager.model


def forbid_eos_and_slow_down(head, inputs, logits):
    logits[..., 0] = -torch.inf
    time.sleep(0.002)


def test_a_completion_runs_on_the_packed_layers(server, model):
    layer = served_model(server).model.layers[0]
    assert isinstance(layer.mlp, SparseFFN)
    assert isinstance(layer.self_attn.o_proj, PackedLinear)
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    result = complete(server, [PROMPTS[0]], n=1, frequency_penalty=0, user="me", stop=None)
    assert result.choices[0].text == stock_text(model, PROMPTS[0], 12)
    assert result.choices[0].finish_reason == "length"
    prompt_tokens = len(tiny_tokenizer()(PROMPTS[0])["input_ids"])
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (prompt_tokens, 12)


def test_a_client_retrieves_only_the_served_model(folder, model):
    with running(folder, name="team/tiny") as server:
        assert [server.client.models.retrieve("team/tiny")] == server.client.models.list().data
        with pytest.raises(openai.NotFoundError, match="team/other"):
            server.client.models.retrieve("team/other")


def test_a_chat_streams_what_it_answers_whole(server, model):
    expected = stock_answer(model, chat_tokenizer(), CHAT, 9)
    options = {"model": "tiny", "temperature": 0, "max_completion_tokens": 9}
    whole = server.client.chat.completions.create(messages=CHAT, **options)
    assert whole.choices[0].message.content == expected

    in_parts = [{"role": "developer", "content": [{"type": "text", "text": "dog"}]}, CHAT[1]]
    *chunks, last = server.client.chat.completions.create(
        messages=in_parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage == whole.usage
    _, events = post(server, {"prompt": "a", "max_tokens": 1, "stream": True})
    assert events.endswith("data: [DONE]\n\n")


def test_stop_strings_cut_the_text_wherever_the_tokens_end(server, model):
    text = stock_text(model, PROMPTS[1], 12)
    for start in range(0, len(text) - 2, 2):
        stop = text[start : start + 3]
        stops = [text[:2] + "never", stop]
        whole = complete(server, PROMPTS[1], stop=stop).choices[0]
        assert (whole.text, whole.finish_reason) == (text.partition(stop)[0], "stop")
        chunks = [each.choices[0] for each in complete(server, PROMPTS[1], stop=stops, stream=True)]
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert chunks[-1].finish_reason == "stop"
    assert complete(server, PROMPTS[1], stop=text[-1] + "never").choices[0].text == text


def test_32_clients_get_the_text_that_each_gets_alone(server, model):
    prompts = [TEXT[start : start + 3 + 2 * start] for start in range(32)]
    sizes = []
    hook = served_model(server).lm_head.register_forward_hook(
        lambda _, __, logits: sizes.append(logits.shape[1])
    )
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda prompt: complete(server, prompt, max_tokens=24), prompts))
    hook.remove()
    assert [each.choices[0].text for each in results] == [stock_text(model, p, 24) for p in prompts]
    assert 1 < max(sizes) <= 16


def test_sampling_follows_each_request(server):
    def text(**options):
        return complete(server, **{"temperature": 1.5} | options).choices[0].text

    greedy = text(temperature=0)
    assert text(seed=1) == text(seed=1) != text(seed=-2) != greedy
    assert text(top_p=1e-6) == text(top_p=0) == text(extra_body={"top_k": 1}) == greedy


def test_greedy_text_repeats_when_the_best_logits_tie(server):
    def tie_ten_tokens(head, inputs, logits):
        logits[..., 70:80] = 100

    with served_model(server).lm_head.register_forward_hook(tie_ten_tokens):
        texts = {complete(server).choices[0].text for _ in range(2)}
        assert len(texts) == 1
        assert complete(server, temperature=1, seed=0).choices[0].text not in texts


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place(tmp_path, stream):
    save(tmp_path)
    with running(tmp_path, batch=1) as server:
        steps = []
        has_started = threading.Event()

        head = served_model(server).lm_head
        head.register_forward_hook(forbid_eos_and_slow_down)
        head.register_forward_hook(lambda *_: steps.append(1) or has_started.set())
        with connect(server) as connection:
            send(connection, {"prompt": "dog", "max_tokens": 4000, "stream": stream})
            assert has_started.wait(60)
        assert complete(server).usage.completion_tokens == 12
        steps_so_far = len(steps)
        assert complete(server).usage.completion_tokens == 12
        assert len(steps) == steps_so_far + 12 < 4000


def test_requests_that_outgrow_the_cache_together_still_finish(tmp_path):
    model = save(tmp_path)
    prompts = [letter * 250 for letter in "XYZ"]
    with running(tmp_path, cache_tokens=768) as server, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda prompt: complete(server, prompt, max_tokens=30), prompts))
        assert server.served.context == 768
        assert complete(server, "X" * 765, max_tokens=None).usage.total_tokens == 768
    assert [each.choices[0].text for each in results] == [stock_text(model, p, 30) for p in prompts]


@pytest.mark.parametrize(
    "changes",
    [
        {"family": "mistral", "sliding_window": 4},
        {"family": "qwen2"},
        {"family": "gpt2"},
    ],
    ids=lambda changes: changes["family"],
)
def test_other_families_without_a_chat_template_end_at_eos(tmp_path, changes):
    model = save(tmp_path, tiny_tokenizer(), **changes)
    (tokens,) = stock_tokens(model, tiny_tokenizer(), PROMPTS[1:2], 8)
    model.generation_config.eos_token_id = tokens[-1]
    model.save_pretrained(tmp_path)
    with running(tmp_path) as server:
        (choice,) = complete(server, PROMPTS[1]).choices
        assert choice.text == tiny_tokenizer().decode(tokens[: tokens.index(tokens[-1])])
        assert choice.finish_reason == "stop"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.client.chat.completions.create(model="tiny", messages=CHAT)


@pytest.mark.parametrize(
    ("changes", "status", "fact"),
    [
        ({"model": "another"}, 404, "model_not_found"),
        ({"prompt": "X" * CONTEXT}, 400, "context_length_exceeded"),
        ({"max_tokens": 10**30}, 400, "context_length_exceeded"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "\ud800"}, 400, "UTF-8"),
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"stop": ""}, 400, "stop"),
        ({"n": 2}, 400, "support n"),
        ({"logprobs": 5}, 400, "logprobs"),
        ({"generation_config": "{}"}, 400, "generation_config"),
    ],
)
def test_a_bad_request_gets_openais_error_body(server, changes, status, fact):
    got_status, body = post(server, {"prompt": "dog", "stream": True} | changes)
    assert got_status == status
    assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
    assert fact in body


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ([{"role": "tool", "content": "a"}], "messages.0.role"),
        ([{"role": "user"}], "messages.0.content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages.0.content.0.type"),
    ],
)
def test_bad_messages_are_named(server, messages, param):
    with pytest.raises(openai.BadRequestError) as raised:
        server.client.chat.completions.create(model="tiny", messages=messages)
    assert raised.value.param == param


def test_only_json_objects_on_our_routes_are_taken(server):
    for body in ("{", "[]", ""):
        status, answer = post(server, body)
        assert status == 400
        assert "JSON" in json.loads(answer)["error"]["message"]
    for path in ("/load_model", "/reset", "/v1/responses", "/docs"):
        status, answer = post(server, {}, path)
        assert status == 404
        assert path in json.loads(answer)["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    status, answer = post(server, "", **{"Content-Length": str(10**9)})
    assert status == 413
    assert "327,680" in json.loads(answer)["error"]["message"]
    status, answer = post(server, iter([b" " * 327_681]))  # This announces no length.
    assert status == 413
    assert "error" in json.loads(answer)


def test_every_route_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError) as raised:
        server.client.with_options(api_key="wrong").models.list()
    assert raised.value.code == "invalid_api_key"
    assert post(server, {"prompt": "a"}, Authorization="")[0] == 401
    with connect(server) as connection:
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_fails_tells_its_client_and_stops_the_server(tmp_path, stream):
    save(tmp_path)
    with running(tmp_path) as server:
        served_model(server).lm_head.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match="division by zero"):
            list(complete(server, stream=stream))
        with pytest.raises(UserError, match="stopped"):
            server.outcome.result(60)


def test_stopping_ends_an_open_stream_with_an_error(tmp_path):
    save(tmp_path)
    with running(tmp_path) as server:
        served_model(server).lm_head.register_forward_hook(forbid_eos_and_slow_down)
        chunks = complete(server, max_tokens=4000, stream=True)
        server.should_exit = True
        with pytest.raises(openai.APIError, match="stopping"):
            list(chunks)
        assert server.outcome.result(60) is None


def test_the_command_listens_on_localhost_and_reads_the_key(folder, model, monkeypatch):
    keys = []
    monkeypatch.setattr(
        ModelServer,
        "answer_requests",
        lambda server: keys.append(server.config.app.user_middleware[0].kwargs["api_key"]),
    )
    command = ["serve", str(folder), "--port", "0", "--device", "cpu", "--no-pack"]
    result = CliRunner().invoke(app, command, env={"SPARSETRAIN_API_KEY": KEY})
    assert f"{folder} at http://127.0.0.1:" in result.stdout
    assert keys == [KEY]


def test_mistakes_are_refused_before_the_weights_load(tmp_path):
    def assert_refused(pattern, **options):
        with pytest.raises(UserError, match=pattern), running(tmp_path, **options):
            pass

    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_refused("API key", api_key="")
    assert_refused("--cuda-graphs", cuda_graphs=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(f"port {port}", port=port)
    pruned_model("mamba").config.save_pretrained(tmp_path)
    assert_refused("cannot be served")


def test_a_family_that_continuous_batching_lacks_is_named(tmp_path):
    save(tmp_path, family="opt")
    with pytest.raises(UserError, match="OPTForCausalLM"), running(tmp_path):
        pass


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_only_captured_steps_may_use_cudnns_attention(tmp_path, cuda_graphs, monkeypatch):
    keep = engine._keep_cudnn_to_graphs
    monkeypatch.setattr(engine, "_keep_cudnn_to_graphs", lambda model, _: keep(model, cuda_graphs))
    save(tmp_path)
    allowed = []
    with running(tmp_path) as server:
        served_model(server).lm_head.register_forward_hook(
            lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        )
        complete(server, max_tokens=3)
    assert allowed == [False, cuda_graphs, cuda_graphs]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_cuda_graphs_are_the_default_unless_the_model_synchronizes(family, monkeypatch):
    model = pruned_model(family)
    monkeypatch.setattr(gpu_settings, "forbid_host_sync", contextlib.nullcontext)
    assert gpu_settings.choose_cuda_graphs(model, 4, None) is True
    assert gpu_settings.choose_cuda_graphs(model, 4, False) is False

    def synchronize(head, inputs):
        if inputs[0].shape[1] == 4:
            raise RuntimeError("called a synchronizing CUDA operation")

    watch = partial(model.lm_head.register_forward_pre_hook, synchronize)
    monkeypatch.setattr(gpu_settings, "forbid_host_sync", watch)
    with pytest.warns(FallbackWarning, match="synchronizing"):
        assert gpu_settings.choose_cuda_graphs(model, 4, None) is False
    with pytest.raises(UserError, match="--cuda-graphs"):
        gpu_settings.choose_cuda_graphs(model, 4, True)


@pytest.mark.parametrize(
    ("width", "context", "expected"),
    [(64, 100, 2 * 16 * 256), (64, 8192, 2 * 16 * 8192), (64, 2**17, 2**20), (4096, 4096, None)],
)
def test_the_default_cache_on_a_gpu_holds_what_a_batch_can_use(width, context, expected):
    config = LlamaConfig(hidden_size=width, max_position_embeddings=context)
    model = build_skeleton(config, torch.bfloat16)
    assert gpu_settings.default_cache_tokens(model, 16, free_bytes=60 * 2**30) == expected


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::sparsetrain.FallbackWarning")
@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_a_gpu_serves_on_the_kernels(tmp_path, cuda_graphs, caplog):
    model = save(tmp_path, activation="relu", hidden_size=64, head_dim=32, intermediate_size=128)
    options = {"device": "cuda", "dtype": "fp16", "pack": "always"}
    with (
        caplog.at_level("INFO", "sparsetrain"),
        running(tmp_path, cuda_graphs=cuda_graphs, **options) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        results = list(pool.map(lambda prompt: complete(server, prompt, max_tokens=4), PROMPTS))
        settings = server.served.engine.manager.continuous_batching_config
    assert settings.use_cuda_graph == (False, cuda_graphs is None)
    assert "fired rows (Triton)" in caplog.text
    assert [each.choices[0].text for each in results] == [stock_text(model, p, 4) for p in PROMPTS]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "sparsetrain.inference.serving.server")
    with pytest.raises(UserError, match=r"sparsetrain\[serve\]"):
        CliRunner().invoke(app, ["serve", "model"], catch_exceptions=False)
