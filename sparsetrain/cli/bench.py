"""`sparsetrain bench`."""

from pathlib import Path
from typing import Annotated

import typer

from sparsetrain.cli.options import (
    USUAL_SPARSITIES,
    ActivationSparsities,
    AsJson,
    Compile,
    Device,
    Dtype,
    Precision,
    Seconds,
    Sparsities,
    sparsity_points,
    usual_dtype,
)
from sparsetrain.cli.sizes import GRAM_HELP, MATMUL_HELP, parse_problems
from sparsetrain.cli.train import Overrides

app = typer.Typer(
    no_args_is_help=True, help="Measure speed against dense PyTorch.", rich_markup_mode=None
)

Subject = Annotated[
    str,
    typer.Argument(
        metavar="RUN|CONFIG", help="A run, at its last checkpoint; or a config, at its first step."
    ),
]


@app.command()
def ffn(
    run: Annotated[
        Path | None, typer.Argument(help="A run, whose layers are measured on its own text.")
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(help="An .npz of firing masks, each packed along its neurons.")
    ] = None,
    nonzeros: Annotated[
        list[float] | None,
        typer.Option(
            help="Of a synthetic layer, or of each mask once copies are ORed onto it. May be repeated."
        ),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="[default: 16384 on a GPU, 1024 on a CPU]")
    ] = None,
    hidden: Annotated[
        int | None, typer.Option(min=2, help="[default: 2048 on a GPU, 256 on a CPU]")
    ] = None,
    neurons: Annotated[
        int | None, typer.Option(min=1, help="[default: 5632 on a GPU, 2048 on a CPU]")
    ] = None,
    gated: Annotated[bool, typer.Option(help="Whether the block has a gate.")] = True,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time one feed-forward block, in training and in inference, and check its results."""
    from sparsetrain.bench.ops.ffn import bench_ffn
    from sparsetrain.common.devices import use_device

    bench_ffn(run, masks, nonzeros, tokens, hidden, neurons, gated, use_device(device)).show(
        as_json
    )


@app.command()
def train(
    source: Subject,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps in each of two rounds.")] = 15,
    as_json: AsJson = False,
) -> None:
    """Time whole training steps beside the dense ReLU model with the same weights and batches."""
    from sparsetrain.bench.models.train import bench_train

    bench_train(source, overrides or [], steps).show(as_json)


@app.command()
def shampoo(
    source: Subject,
    overrides: Overrides = None,
    steps: Annotated[
        int, typer.Option(min=2, help="Timed steps of each optimizer, after two untimed ones.")
    ] = 5,
    as_json: AsJson = False,
) -> None:
    """Time whole training steps with Shampoo beside AdamW, its roots averaged in, and check its update."""
    from sparsetrain.bench.models.shampoo import bench_shampoo

    bench_shampoo(source, overrides or [], steps).show(as_json)


@app.command()
def forward(
    source: Subject,
    overrides: Overrides = None,
    steps: Annotated[
        int, typer.Option(min=1, help="Timed micro-batches in each of two rounds.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Time a batched forward pass, with every block sparse, beside the dense ReLU model."""
    from sparsetrain.bench.models.forward import bench_forward

    bench_forward(source, overrides or [], steps).show(as_json)


@app.command()
def decode(
    source: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A run, a folder or a Hub name.")
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help="Random weights: 13b, 7b, 1.5b or tiny. [default: 13b on a GPU, tiny on a CPU]"
        ),
    ] = None,
    sparsity: Annotated[
        float | None, typer.Option(help="Of a shape's weights. [default: 0.5, but for 1.5b]")
    ] = None,
    activation_sparsity: Annotated[
        float | None,
        typer.Option(help="Gives a shape thresholds. It is then pruned only with --sparsity."),
    ] = None,
    nonzeros: Annotated[
        float | None, typer.Option(help="Makes a shape a ReLU model. [default: 30 for 1.5b]")
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="In place of a shape's own number.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1, help="[default: 16 for 13b and 7b, 2 for tiny; else, or with thresholds, 1]"
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    new_tokens: Annotated[int, typer.Option(min=2)] = 256,
    rounds: Annotated[int, typer.Option(min=1, help="Of each side. The median counts.")] = 3,
    compile: Compile = None,
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Time decoding beside the dense model in the same loop, and check the logits."""
    from sparsetrain.bench.models.decode import Work, bench_decode
    from sparsetrain.bench.models.random_models import choose_subject
    from sparsetrain.common.devices import choose_dtype, use_device

    place = use_device(device)
    precision = choose_dtype(dtype, place)
    subject = choose_subject(source, shape, layers, sparsity, nonzeros, activation_sparsity, place)
    batch = batch or (1 if isinstance(subject, str) else subject.shape.batch)
    work = Work(
        batch,
        prompt_tokens,
        new_tokens,
        rounds,
        place.type == "cuda" if compile is None else compile,
    )
    bench_decode(subject, work, place, precision).show(as_json)


@app.command()
def spmm(
    size: Annotated[
        list[str] | None, typer.Option(help="OUTPUTSxINPUTS. Repeatable. [default: OPT's on a GPU]")
    ] = None,
    sparsity: Sparsities = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. [default: 8, 16 and 32]")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 0.02,
    as_json: AsJson = False,
) -> None:
    """Time a pruned layer's product beside cuBLAS and PyTorch's 2:4, and check its results."""
    from sparsetrain.bench.ops.spmm import bench_spmm
    from sparsetrain.common.devices import use_device

    place = use_device(device)
    dtype = usual_dtype(dtype, place)
    layers = [problem.shape for problem in parse_problems("a layer", size, dtype)]
    bench_spmm(
        layers, sparsity or USUAL_SPARSITIES, tokens or [8, 16, 32], dtype, place, seconds
    ).show(as_json)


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
    """Time one token's product under a threshold, in each format, beside cuBLAS, and check its results."""
    from sparsetrain.bench.ops.spmspv import bench_spmspv
    from sparsetrain.common.devices import use_device

    place = use_device(device)
    dtype = usual_dtype(dtype, place)
    layers = [problem.shape for problem in parse_problems("a layer", size, dtype)]
    points = sparsity_points(sparsity, activation_sparsity)
    bench_spmspv(layers, points, dtype, place, seconds).show(as_json)


@app.command()
def gram(
    size: Annotated[list[str] | None, typer.Option(help=GRAM_HELP)] = None,
    masks: Annotated[
        Path | None, typer.Option(help="An .npz of firing masks, for the path from TwELL.")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time XᵀX on each path, and check its results."""
    from sparsetrain.bench.ops.gram import bench_gram
    from sparsetrain.common.devices import use_device

    place = use_device(device)
    dtype = usual_dtype(dtype, place)
    bench_gram(parse_problems("gram", size, dtype), masks, dtype, place, seconds).show(as_json)


@app.command()
def gptq(
    shape: Annotated[
        list[str] | None, typer.Option(help="8b, 70b or small. [default: the first two on a GPU]")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="[default: 128 on a GPU, 16 on a CPU]")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=1, help="[default: 2048 on a GPU, 128 on a CPU]")
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time one block's Hessians and its quantization beside the textbook procedure, and check their results."""
    from sparsetrain.bench.models.gptq import bench_gptq
    from sparsetrain.common.devices import use_device

    bench_gptq(shape or [], samples, seq_len, use_device(device)).show(as_json)


@app.command()
def matmul(
    size: Annotated[list[str] | None, typer.Option(help=MATMUL_HELP)] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Time Strassen's products, forced and as the atlas chooses, and check their results."""
    from sparsetrain.bench.ops.matmul import bench_matmul, usual_problems
    from sparsetrain.common.devices import use_device

    place = use_device(device)
    problems = parse_problems("matmul", size, usual_dtype(dtype, place)) or usual_problems(
        place, dtype
    )
    bench_matmul(problems, place, seconds).show(as_json)
