"""`sparsetrain bench serve`: the server on a sparse or quantized model, beside its dense self.

OpenAI's client streams greedy completions over HTTP, from a process of its own. Each answer is
then checked against stock `forward`, which must rank every token of it first or nearly so.
"""

import gc
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models.numbered_tokenizer import numbered_tokenizer, to_ids, to_text
from sparsetrain.bench.models.random_models import RandomModel, pack_rounded_layers
from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.inference.packing.prepare import PackMode, describe_layers, prepare_for_decode
from sparsetrain.inference.serving.engine import PAGE_TOKENS
from sparsetrain.inference.serving.server import ServerOptions, listen, start_server

_MODEL_NAME = "random"
# These are in standard deviations of a step's logits. A random token falls short by 3 to 4.
_MAX_DENSE_SHORTFALL = 0.5
_ROUNDING_SHORTFALL = 0.1
_COLUMNS = {
    "clients": ("clients", "{}"),
    "model": ("model", "{}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "first_token_ms": ("first token ms", "{:.1f}"),
    "ms_per_token": ("ms a further token", "{:.2f}"),
    "logit_shortfall": ("logit shortfall", "{:.3f}"),
}


class ServingWorkload(NamedTuple):
    """What the clients ask of each side."""

    client_counts: Sequence[int]
    prompt_tokens: int
    new_tokens: int
    rounds: int

    @property
    def length(self) -> int:
        """The tokens of a prompt and its answer together."""
        return self.prompt_tokens + self.new_tokens


class _Answer(NamedTuple):
    """One streamed answer, with the times at which it was asked for, began and ended."""

    prompt: list[int]
    tokens: list[int]
    asked: float
    began: float
    ended: float


Rounds = list[list[_Answer]]
"""The answers of every client, in each round."""


def _run_clients(url: str, prompts: list[list[list[int]]], new_tokens: int) -> Rounds:
    """Send each round's `prompts` at once, one from each client, and return the answers."""
    import openai  # It comes with the extra `serve`, which the server has asked for by now.

    def ask(prompt: list[int]) -> _Answer:
        asked = time.perf_counter()
        stream = client.completions.create(
            model=_MODEL_NAME,
            prompt=to_text(prompt),
            max_tokens=new_tokens,
            temperature=0,
            stream=True,
        )
        pieces = [(chunk.choices[0].text, time.perf_counter()) for chunk in stream]
        times = [arrival for text, arrival in pieces if text]
        tokens = to_ids("".join(text for text, _ in pieces))
        return _Answer(prompt, tokens, asked, times[0], times[-1])

    http_client = openai.DefaultHttpxClient(trust_env=False)  # No proxy may come between.
    with (
        openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=http_client) as client,
        ThreadPoolExecutor(len(prompts[0])) as threads,
    ):
        return [list(threads.map(ask, round_prompts)) for round_prompts in prompts]


def _serve_rounds(
    model: Any, clients: int, workload: ServingWorkload, client_process: Executor
) -> Rounds:
    """Serve the timed rounds after an untimed one, which captures the graphs of every length."""
    vocabulary_size = model.config.vocab_size
    # No prompt repeats, since the server would find it in its prefix cache.
    size = (1 + workload.rounds, clients, workload.prompt_tokens)
    prompts = torch.randint(vocabulary_size, size, generator=torch.Generator().manual_seed(0))
    options = ServerOptions(
        batch=clients,
        cache_tokens=2 * (clients + 1) * round_up(workload.length, PAGE_TOKENS),
        cuda_graphs=model.device.type == "cuda",
    )
    tokenizer = numbered_tokenizer(vocabulary_size)
    with (
        listen(options) as listener,
        start_server(model, tokenizer, _MODEL_NAME, listener, options) as server,
    ):
        asking = client_process.submit(
            _run_clients, server.url, prompts.tolist(), workload.new_tokens
        )
        asking.add_done_callback(lambda _: setattr(server, "should_exit", True))
        server.answer_requests()
        if not asking.done():  # The server takes Ctrl-C for an ordinary end.
            raise KeyboardInterrupt
    return asking.result()[1:]


def _summarize(rounds: Rounds, new_tokens: int) -> dict[str, float]:
    """Return the medians of the rounds' throughput, and of the answers' latencies."""
    answers = [answer for answers in rounds for answer in answers]
    round_seconds = statistics.median(
        max(answer.ended for answer in answers) - min(answer.asked for answer in answers)
        for answers in rounds
    )
    waiting_seconds = statistics.median(answer.began - answer.asked for answer in answers)
    streaming_seconds = statistics.median(answer.ended - answer.began for answer in answers)
    return {
        "tokens_per_s": len(rounds[0]) * new_tokens / round_seconds,
        "first_token_ms": waiting_seconds * 1e3,
        "ms_per_token": streaming_seconds / (new_tokens - 1) * 1e3,
    }


@torch.no_grad()
def _logit_shortfall(model: Any, answers: list[_Answer]) -> float:
    """Return how far an answer's token is below stock `forward`'s best, at the worst step.

    The unit is the standard deviation of that step's logits. Rounding may change which of two
    nearly equal tokens wins, so the two sides' texts cannot be compared directly.
    """
    shortfalls = []
    for answer in answers:
        ids = torch.tensor(answer.prompt + answer.tokens, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
        logits = logits[len(answer.prompt) - 1 : -1]
        chosen = logits.gather(1, ids[len(answer.prompt) :, None])[:, 0]
        shortfalls.append((logits.amax(1) - chosen) / logits.std(1))
    return torch.cat(shortfalls).max().item()


def _build_side(
    source: RandomModel,
    side: str,
    clients: int,
    length: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """Return the model with the layers that `serve` would give it, or with `serve --no-pack`'s."""
    gc.collect()  # Only one model is in memory at a time.
    model = source.build(length, device, dtype).eval()
    model.generation_config.eos_token_id = None  # Every answer has its full length.
    if side == "sparse" and source.bits:
        pack_rounded_layers(model, source.bits)
    pack: PackMode = "always" if side == "sparse" else "never"
    prepare_for_decode(model, device, pack=pack, batch=clients, thresholds=False)
    return model


@explain_out_of_memory("Lower --clients, or choose a smaller model.")
def bench_serve(
    source: RandomModel, workload: ServingWorkload, device: torch.device, dtype: torch.dtype
) -> BenchmarkReport:
    """Serve a model dense and then sparse to each number of clients, and check the answers."""
    sides = [(clients, side) for clients in workload.client_counts for side in ("dense", "sparse")]
    served: dict[tuple[int, str], Rounds] = {}
    rows: dict[tuple[int, str], dict[str, Any]] = {}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client_process,
        progress("Measuring", len(sides)) as bar,
    ):
        for done, (clients, side) in enumerate(sides):
            bar.update(done, f"{side}, {clients} at once")
            model = _build_side(source, side, clients, workload.length, device, dtype)
            served[clients, side] = _serve_rounds(model, clients, workload, client_process)
            kernels = dict(Counter(describe_layers(model, clients).values()))
            rows[clients, side] = {"clients": clients, "model": side, "kernels": kernels}
            del model

    gc.collect()
    stock_model = source.build(workload.length, device, dtype).eval()
    for key, rounds in served.items():
        rows[key] |= _summarize(rounds, workload.new_tokens)
        rows[key]["logit_shortfall"] = _logit_shortfall(stock_model, rounds[-1])

    summary = {}
    failure = None
    for clients in workload.client_counts:
        dense, sparse = rows[clients, "dense"], rows[clients, "sparse"]
        summary[f"speedup_at_{clients}"] = sparse["tokens_per_s"] / dense["tokens_per_s"]
        allowed_shortfall = 2 * dense["logit_shortfall"] + _ROUNDING_SHORTFALL
        is_dense_right = dense["logit_shortfall"] <= _MAX_DENSE_SHORTFALL
        if not (is_dense_right and sparse["logit_shortfall"] <= allowed_shortfall):
            failure = "the answers are not the model's greedy text"
    lengths = {len(answer.tokens) for rounds in served.values() for r in rounds for answer in r}
    if lengths != {workload.new_tokens}:
        failure = f"an answer does not have {workload.new_tokens} tokens"

    setup = source.describe() | {
        "dtype": str(dtype).removeprefix("torch."),
        "prompt_tokens": workload.prompt_tokens,
        "new_tokens": workload.new_tokens,
    }
    return BenchmarkReport(device, setup, _COLUMNS, list(rows.values()), summary, failure)
