"""The `sparsetrain probe` and `sparsetrain atlas` commands."""

from pathlib import Path
from typing import Annotated

import typer

from sparsetrain.cli.options import AsJson, Device, Dtype, Seconds, dtype_or_default, parse_dtype
from sparsetrain.cli.sizes import GRAM_HELP, MATMUL_HELP, parse_problems
from sparsetrain.common.errors import UserError, suggest

ConfigModel = Annotated[
    str | None,
    typer.Option(
        help="A Hugging Face folder or Hub name, whose GEMM sizes are used. "
        "Only its config is read."
    ),
]
TokensPerPass = Annotated[
    int, typer.Option(min=2, max=2**30, help="The tokens in one pass through --model.")
]


def probe(
    matmul: Annotated[list[str] | None, typer.Option(metavar="SIZE", help=MATMUL_HELP)] = None,
    gram: Annotated[list[str] | None, typer.Option(metavar="SIZE", help=GRAM_HELP)] = None,
    ffn: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="TOKENSxHIDDENxNEURONS. Repeatable.")
    ] = None,
    spmm: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="TOKENSxOUTPUTSxINPUTS. Repeatable.")
    ] = None,
    model: ConfigModel = None,
    tokens: TokensPerPass = 16384,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Measure which paths are fastest on this machine.

    The results are stored in your atlas, which the ops then follow. Without a size or a model, a
    few common sizes of matmul and gram are measured.
    """
    from sparsetrain.atlas.display import print_records
    from sparsetrain.atlas.records import user_atlas_path
    from sparsetrain.bench.ops.probe import default_problems, run_probe
    from sparsetrain.common.devices import use_device

    torch_device = use_device(device)
    dtype = dtype_or_default(dtype, torch_device)
    problems = [
        *parse_problems("matmul", matmul, dtype),
        *parse_problems("gram", gram, dtype),
        *parse_problems("ffn", ffn, dtype),
        *parse_problems("spmm", spmm, dtype),
    ]
    if model:
        from sparsetrain.bench.ops.model_problems import count_model_problems

        problems += count_model_problems(model, tokens, dtype).keys()
    unique_problems = list(dict.fromkeys(problems)) or default_problems(torch_device, dtype)
    records = run_probe(unique_problems, torch_device, seconds)
    note = f"Stored {len(records)} measurement(s) in {user_atlas_path()}."
    print_records(records, [note], as_json)


def atlas(
    op: Annotated[
        str | None, typer.Option(help="Show only this op: matmul, gram, ffn or spmm.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Show only this dtype.", callback=parse_dtype)
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="Show only devices with this text in their name.")
    ] = None,
    wins: Annotated[bool, typer.Option("--wins", help="Show only the paths that win.")] = False,
    model: ConfigModel = None,
    tokens: TokensPerPass = 16384,
    total_tokens: Annotated[
        float, typer.Option(min=1, help="The tokens over which --model's savings are counted.")
    ] = 1e12,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot speed-up against size to this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the sizes at which each path wins.

    Lists the measurements that ship with sparsetrain, and those of your own probes. With --model,
    it also estimates the GPU-hours that the wins would save that model.
    """
    from sparsetrain.atlas import display
    from sparsetrain.atlas.records import SHAPE_LENGTHS, library_versions, same_major_versions
    from sparsetrain.bench.ops.common import DTYPES

    for option, value, choices in (("--op", op, SHAPE_LENGTHS), ("--dtype", dtype, DTYPES)):
        if value is not None and value not in choices:
            raise UserError(f"There is no {option} {value}. {suggest(value, choices)}")

    records = display.select_records(op, dtype, gpu)
    notes = []
    if model:
        from sparsetrain.bench.ops.model_problems import count_model_problems
        from sparsetrain.common.devices import choose_device

        problems = count_model_problems(
            model, tokens, dtype_or_default(dtype, choose_device("auto"))
        )
        records = [record for record in records if record.problem in problems]
        savings = display.describe_savings(records, problems, passes=total_tokens / tokens)
        notes = [f"Over {total_tokens:.3g} tokens:", *savings]
    if not records:
        option = " --model" if model else f" --{op} SIZE" if op else ""
        command = f"sparsetrain probe{option}"
        notes = [f"The atlas has no matching measurements. `{command}` measures it."]
    # This filter comes after the savings, whose total time includes the sizes that do not win.
    if wins:
        records = [record for record in records if display.is_win(record)]
    other_versions = [
        libraries
        for libraries in sorted({record.libraries for record in records})
        if not same_major_versions(libraries, library_versions())
    ]
    if other_versions:
        notes.append(
            f"Measured with {' or '.join(other_versions)}, and you have {library_versions()}. "
            "`sparsetrain probe` measures this machine."
        )
    if plot:
        display.plot_records(records, plot)
    display.print_records(records, notes, as_json)
