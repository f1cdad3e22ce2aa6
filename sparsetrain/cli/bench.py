"""The `sparsetrain bench` commands. `--help` lists them in this order: models, ops, and text."""

from pathlib import Path
from typing import Annotated

import typer

from sparsetrain.cli.options import (
    DEFAULT_SPARSITIES,
    ActivationSparsities,
    AsJson,
    Compile,
    Data,
    Device,
    Dtype,
    Precision,
    Seconds,
    Sparsities,
    TextField,
    dtype_or_default,
    sparsity_points,
)
from sparsetrain.cli.sizes import GRAM_HELP, MATMUL_HELP, parse_layer_sizes, parse_problems
from sparsetrain.cli.train import ConfigName, Overrides

app = typer.Typer(
    no_args_is_help=True, help="Measure speed against dense PyTorch.", rich_markup_mode=None
)

RunOrConfig = Annotated[
    str,
    typer.Argument(
        metavar="RUN|CONFIG",
        help="A run, which is measured at its last checkpoint, or a config, at its first step.",
    ),
]


# Whole models


@app.command()
def quality(
    config: ConfigName,
    out: Annotated[Path, typer.Option(help="The folder for the study's runs, results and plot.")],
    overrides: Overrides = None,
    arm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME [KEY=VALUE]...'",
            help="dense, narrow, adamw, sparse or a new name, with any keys of its own. "
            "Repeatable. [default: those four]",
        ),
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option(help="A budget, such as 100M. Repeatable. [default: the config's]"),
    ] = None,
    lr: Annotated[
        list[float] | None,
        typer.Option(help="A learning rate. Repeatable. [default: each arm's optim.lr]"),
    ] = None,
    seed: Annotated[
        list[int] | None, typer.Option(help="A seed. Repeatable. [default: run.seed]")
    ] = None,
    eval_data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="A text to score each run on. Repeatable: arms are judged on the first. "
            "[default: the validation split]",
        ),
    ] = None,
    narrow: Annotated[
        float, typer.Option(help="The narrow arm's share of the FFN's width.")
    ] = 0.45,
    jobs: Annotated[
        int, typer.Option(min=1, max=64, help="The runs at once. With several, none is timed.")
    ] = 1,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Only compare the results that --out holds.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train sparse and dense arms, and compare loss for time.

    Each finished run is kept as a JSON file, so a study can be run in parts.
    """
    from sparsetrain.bench.quality.study import StudyOptions, bench_quality

    options = StudyOptions(
        out=out,
        arms=arm or [],
        tokens=tokens or [],
        rates=lr or [],
        seeds=seed or [],
        eval_data=eval_data or [],
        narrow_share=narrow,
        jobs=jobs,
        report_only=report_only,
    )
    bench_quality(config, overrides or [], options).show(as_json)


@app.command()
def train(
    source: RunOrConfig,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="The timed steps in each of two rounds.")] = 15,
    torchao: Annotated[
        bool,
        typer.Option("--torchao", help="Set train.fp8=true, and time stock torchao FP8 as well."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time whole training steps, sparse beside dense.

    The baseline is the dense ReLU model with the same weights and batches. The two losses must
    agree, and so must the norms of each parameter's gradient. With train.fp8=true, both models are
    timed without FP8 and with it.
    """
    from sparsetrain.bench.models.train import bench_train

    bench_train(source, overrides or [], steps, torchao).show(as_json)


@app.command()
def muon(
    source: RunOrConfig,
    overrides: Overrides = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            help="OUTPUTSxINPUTS of a matrix on which Newton–Schulz is timed. Repeatable. "
            "[default: from 512x512 to 11264x4096 on a GPU]"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time Muon beside torch's Muon and AdamW.

    Measures the update, its share of a dense step, and Newton–Schulz with the triangle and without.
    """
    from sparsetrain.bench.models.muon import bench_muon

    bench_muon(source, overrides or [], parse_layer_sizes(size)).show(as_json)


@app.command()
def shampoo(
    source: RunOrConfig,
    overrides: Overrides = None,
    steps: Annotated[
        int, typer.Option(min=2, help="The timed steps of each optimizer, after two untimed ones.")
    ] = 5,
    as_json: AsJson = False,
) -> None:
    """Time whole training steps, Shampoo beside AdamW.

    The steps that compute Shampoo's inverse roots are averaged in, and its update is checked.
    """
    from sparsetrain.bench.models.shampoo import bench_shampoo

    bench_shampoo(source, overrides or [], steps).show(as_json)


@app.command()
def forward(
    source: RunOrConfig,
    overrides: Overrides = None,
    steps: Annotated[
        int, typer.Option(min=1, help="The timed micro-batches in each of two rounds.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Time a batched forward pass, sparse beside dense.

    Every FFN takes the sparse path. The baseline is the dense ReLU model with the same weights.
    """
    from sparsetrain.bench.models.forward import bench_forward

    bench_forward(source, overrides or [], steps).show(as_json)


@app.command()
def decode(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A run, a Hugging Face folder or a Hub name."),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help="A model with random weights, in place of MODEL: 13b, 7b, 1.5b or tiny. "
            "[default: 13b on a GPU, tiny on a CPU]"
        ),
    ] = None,
    sparsity: Annotated[
        float | None,
        typer.Option(
            help="The fraction of zeros in a random model's weights. "
            "[default: 0.5, except for 1.5b]"
        ),
    ] = None,
    activation_sparsity: Annotated[
        float | None,
        typer.Option(
            help="Give a random model thresholds that zero this fraction of the inputs. "
            "It is then pruned only with --sparsity."
        ),
    ] = None,
    nonzeros: Annotated[
        float | None,
        typer.Option(
            help="Give a random model ReLU FFNs with so many non-zeros per token. "
            "[default: 30 for 1.5b]"
        ),
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(help="Quantize a random model to 4 or 8 bits, in place of pruning it."),
    ] = None,
    layers: Annotated[
        int | None,
        typer.Option(min=1, help="A random model's decoder layers. [default: those of --shape]"),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The sequences that are decoded together. "
            "[default: 16 for 13b and 7b, 2 for tiny; 1 otherwise, or with thresholds or --bits]",
        ),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="The tokens of each sequence's prefill.")
    ] = 128,
    new_tokens: Annotated[
        int, typer.Option(min=2, help="The tokens to generate for each sequence.")
    ] = 256,
    rounds: Annotated[
        int, typer.Option(min=1, help="The timed runs of each model, whose median is reported.")
    ] = 3,
    compile: Compile = None,
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Time prefill and decoding, sparse beside dense.

    Both models run in the same decoding loop, and their logits are compared.
    """
    from sparsetrain.bench.models.decode import DecodeWorkload, bench_decode
    from sparsetrain.bench.models.random_models import choose_model
    from sparsetrain.common.devices import choose_dtype, use_device

    torch_device = use_device(device)
    torch_dtype = choose_dtype(dtype, torch_device)
    model = choose_model(
        source, shape, layers, sparsity, nonzeros, activation_sparsity, torch_device, bits
    )
    if batch is None:
        batch = 1 if isinstance(model, str) else model.shape.batch
    if compile is None:
        compile = torch_device.type == "cuda"
    workload = DecodeWorkload(batch, prompt_tokens, new_tokens, rounds, compile)
    bench_decode(model, workload, torch_device, torch_dtype).show(as_json)


@app.command()
def serve(
    shape: Annotated[
        str | None,
        typer.Option(
            help="The random model's shape: 13b, 7b, 1.5b or tiny. "
            "[default: 13b on a GPU, tiny on a CPU]"
        ),
    ] = None,
    bits: Annotated[int | None, typer.Option(help="Quantize it to 4 or 8 bits.")] = None,
    sparsity: Annotated[
        float | None, typer.Option(help="Prune it. [default: 0.5 without --bits, except for 1.5b]")
    ] = None,
    nonzeros: Annotated[
        float | None,
        typer.Option(help="Give it ReLU FFNs with so many non-zeros. [default: 30 for 1.5b]"),
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Its decoder layers. [default: those of --shape]")
    ] = None,
    clients: Annotated[
        list[int] | None,
        typer.Option(min=1, max=256, help="The clients at once. Repeatable. [default: 1 and 16]"),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The tokens of a prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, help="The tokens of an answer.")] = 256,
    rounds: Annotated[int, typer.Option(min=1, help="The timed requests of each client.")] = 2,
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Time the server, sparse or quantized beside dense.

    OpenAI's client streams greedy answers, which are checked against stock forward passes.
    """
    from sparsetrain.bench.models.random_models import RandomModel, choose_model
    from sparsetrain.bench.models.serve import ServingWorkload, bench_serve
    from sparsetrain.common.devices import choose_dtype, use_device

    torch_device = use_device(device)
    model = choose_model(None, shape, layers, sparsity, nonzeros, None, torch_device, bits)
    assert isinstance(model, RandomModel)
    workload = ServingWorkload(sorted(set(clients or [1, 16])), prompt_tokens, new_tokens, rounds)
    bench_serve(model, workload, torch_device, choose_dtype(dtype, torch_device)).show(as_json)


GptqSamples = Annotated[
    int | None,
    typer.Option(min=1, help="The calibration samples. [default: 128 on a GPU, 16 on a CPU]"),
]
GptqSeqLen = Annotated[
    int | None,
    typer.Option(min=1, help="The tokens in a sample. [default: 2048 on a GPU, 128 on a CPU]"),
]


@app.command()
def gptq(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="The model whose decoder layer is measured: 8b, 70b or small. Repeatable. "
            "[default: 8b and 70b on a GPU]"
        ),
    ] = None,
    samples: GptqSamples = None,
    seq_len: GptqSeqLen = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time GPTQ beside the textbook procedure.

    Measures one decoder layer's Hessians and its quantization, and checks the results of both.
    """
    from sparsetrain.bench.models.gptq import bench_gptq
    from sparsetrain.common.devices import use_device

    bench_gptq(shape or [], samples, seq_len, use_device(device)).show(as_json)


@app.command("gptq-tools")
def gptq_tools(
    tool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=PYTHON]",
            help="llmcompressor or gptqmodel, with the interpreter of its environment if that is "
            "not this one. Repeatable. [default: those that are installed]",
        ),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="The decoder layers' shape: 8b, 70b or small. [default: 8b on a GPU]"),
    ] = None,
    layers: Annotated[int, typer.Option(min=1, help="The model's decoder layers.")] = 8,
    samples: GptqSamples = None,
    seq_len: GptqSeqLen = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time GPTQ beside llm-compressor and GPTQModel.

    Each tool quantizes the same random model in a process of its own, files included.
    """
    from sparsetrain.bench.models.gptq_tools import bench_gptq_tools
    from sparsetrain.common.devices import use_device

    bench_gptq_tools(tool or [], shape, layers, samples, seq_len, use_device(device)).show(as_json)


@app.command()
def linears(
    batch: Annotated[
        int | None,
        typer.Option(min=1, help="The sequences in a batch. [default: 32 on a GPU, 1 on a CPU]"),
    ] = None,
    seq_len: Annotated[int, typer.Option(min=1, help="The tokens in a sequence.")] = 512,
    layers: Annotated[
        int | None,
        typer.Option(min=1, help="The encoder's layers. [default: 24 on a GPU, 1 on a CPU]"),
    ] = None,
    device: Device = "auto",
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="fp32, bf16 or fp16. Repeatable. [default: fp32, and bf16 on a GPU]"),
    ] = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time a BERT-large encoder after patch_linears.

    Measures the atlas's choice and Strassen forced on every GEMM, and checks both against fp64.
    """
    from sparsetrain.bench.models.linears import EncoderWorkload, bench_linears
    from sparsetrain.common.devices import choose_dtype, use_device

    torch_device = use_device(device)
    is_gpu = torch_device.type == "cuda"
    names = dtype or (["fp32", "bf16"] if is_gpu else ["fp32"])
    dtypes = [choose_dtype(name, torch_device) for name in names]
    workload = EncoderWorkload(
        layers=layers or (24 if is_gpu else 1),
        batch=batch or (32 if is_gpu else 1),
        seq_len=seq_len,
    )
    bench_linears(workload, dtypes, torch_device, seconds).show(as_json)


# Single ops


@app.command()
def ffn(
    run: Annotated[
        Path | None, typer.Argument(help="A run, whose FFNs are measured on its own text.")
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(help="An .npz of firing masks, each bit-packed along its neurons."),
    ] = None,
    nonzeros: Annotated[
        list[float] | None,
        typer.Option(
            help="The non-zeros per token of a synthetic FFN, or of each mask once shuffled "
            "copies are ORed onto it. Repeatable."
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The tokens in a call. [default: 16384 on a GPU, 1024 on a CPU]"),
    ] = None,
    hidden: Annotated[
        int | None,
        typer.Option(min=2, help="The hidden size. [default: 2048 on a GPU, 256 on a CPU]"),
    ] = None,
    neurons: Annotated[
        int | None,
        typer.Option(min=1, help="The FFN's width. [default: 5632 on a GPU, 2048 on a CPU]"),
    ] = None,
    gated: Annotated[bool, typer.Option(help="Whether the FFN has a gate.")] = True,
    activation: Annotated[
        str | None, typer.Option(help="relu, or relu2 for squared ReLU. [default: relu]")
    ] = None,
    scale: Annotated[
        int,
        typer.Option(
            min=1,
            max=64,
            help="Give a run's FFNs this many times their features and neurons, which fire at "
            "the same rates.",
        ),
    ] = 1,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time one FFN, sparse beside dense.

    Measures training and inference, and checks the output and the gradients.
    """
    from sparsetrain.bench.ops.ffn import bench_ffn
    from sparsetrain.common.devices import use_device

    report = bench_ffn(
        run=run,
        masks=masks,
        nonzeros=nonzeros,
        tokens=tokens,
        hidden=hidden,
        neurons=neurons,
        gated=gated,
        activation=activation,
        scale=scale,
        device=use_device(device),
    )
    report.show(as_json)


@app.command()
def spmm(
    size: Annotated[
        list[str] | None,
        typer.Option(help="OUTPUTSxINPUTS. Repeatable. [default: OPT's layers on a GPU]"),
    ] = None,
    sparsity: Sparsities = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="The tokens in a call. Repeatable. [default: 8, 16 and 32]"),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 0.02,
    as_json: AsJson = False,
) -> None:
    """Time a pruned layer's SpMM on a few tokens.

    The baselines are cuBLAS and PyTorch's 2:4 matmul. The results are checked against fp64.
    """
    from sparsetrain.bench.ops.spmm import bench_spmm
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    report = bench_spmm(
        sizes=parse_layer_sizes(size),
        sparsities=sparsity or DEFAULT_SPARSITIES,
        token_counts=tokens or [8, 16, 32],
        dtype=dtype_or_default(dtype, torch_device),
        device=torch_device,
        seconds=seconds,
    )
    report.show(as_json)


@app.command()
def quantized(
    size: Annotated[
        list[str] | None,
        typer.Option(help="OUTPUTSxINPUTS. Repeatable. [default: 5120x13824 both ways on a GPU]"),
    ] = None,
    bits: Annotated[int, typer.Option(help="4 or 8.")] = 4,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="The tokens in a call. Repeatable. [default: 1, 16 and 128]"),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 0.02,
    as_json: AsJson = False,
) -> None:
    """Time a quantized layer whose weight stays packed.

    The baselines are cuBLAS and PyTorch's int4 matmul. The results are checked against fp64.
    """
    from sparsetrain.bench.ops.quantized import bench_quantized
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    report = bench_quantized(
        sizes=parse_layer_sizes(size),
        bits=bits,
        token_counts=tokens or [1, 16, 128],
        dtype=dtype_or_default(dtype, torch_device),
        device=torch_device,
        seconds=seconds,
    )
    report.show(as_json)


@app.command()
def spmspv(
    size: Annotated[
        list[str] | None,
        typer.Option(help="OUTPUTSxINPUTS. Repeatable. [default: 5120x13824 both ways on a GPU]"),
    ] = None,
    sparsity: Sparsities = None,
    activation_sparsity: ActivationSparsities = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 0.02,
    as_json: AsJson = False,
) -> None:
    """Time a pruned layer's SpMSpV on one thresholded token.

    Each weight format is timed beside cuBLAS's GEMV, and its results are checked against fp64.
    """
    from sparsetrain.bench.ops.spmspv import bench_spmspv
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    report = bench_spmspv(
        sizes=parse_layer_sizes(size),
        sparsity_pairs=sparsity_points(sparsity, activation_sparsity),
        dtype=dtype_or_default(dtype, torch_device),
        device=torch_device,
        seconds=seconds,
    )
    report.show(as_json)


@app.command()
def gram(
    size: Annotated[list[str] | None, typer.Option(help=GRAM_HELP)] = None,
    masks: Annotated[
        Path | None, typer.Option(help="An .npz of firing masks, for the path from TwELL.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="The matrices of each --size in a call.")] = 1,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time the Gram matrix XᵀX on each path.

    The baseline is a full cuBLAS GEMM. The results are checked against fp64.
    """
    from sparsetrain.bench.ops.gram import bench_gram
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    dtype = dtype_or_default(dtype, torch_device)
    problems = parse_problems("gram", size, dtype)
    bench_gram(problems, batch, masks, dtype, torch_device, seconds).show(as_json)


@app.command()
def matmul(
    size: Annotated[list[str] | None, typer.Option(help=MATMUL_HELP)] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time Strassen's GEMM beside cuBLAS.

    Measures one level, two levels and the atlas's choice, and checks the results against fp64.
    """
    from sparsetrain.bench.ops.matmul import bench_matmul, default_problems
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    problems = parse_problems("matmul", size, dtype_or_default(dtype, torch_device))
    if not problems:
        problems = default_problems(torch_device, dtype)
    bench_matmul(problems, torch_device, seconds).show(as_json)


# Text


@app.command()
def prepare(
    data: Data = "python-stdlib",
    text_field: TextField = "text",
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or a Hub name. [default: one trained on the text]")
    ] = None,
    megabytes: Annotated[
        float | None, typer.Option(min=0.1, help="How much text. [default: 64 for each core]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time tokenizing into an empty cache, beside the bare tokenizer.

    The start of --data is repeated to fill a temporary JSONL file, and one of a tenth of its size.
    """
    from sparsetrain.bench.prepare import bench_prepare

    bench_prepare(data, text_field, tokenizer, megabytes).show(as_json)
