"""`sparsetrain probe` and `sparsetrain atlas`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sparsetrain.cli.options import AsJson, Device, Dtype, Seconds, given_dtype, usual_dtype
from sparsetrain.cli.sizes import GRAM_HELP, MATMUL_HELP, parse_problems
from sparsetrain.common.errors import UserError, suggest

if TYPE_CHECKING:
    from sparsetrain.atlas.records import Record

Model = Annotated[
    str | None, typer.Option(help="A Hugging Face folder or Hub name. Only its config is read.")
]
Tokens = Annotated[int, typer.Option(min=2, max=2**30, help="In one pass through --model.")]


def _show(records: list["Record"], notes: list[str], as_json: bool) -> None:
    from sparsetrain.bench.ops.atlas_view import COLUMNS, row
    from sparsetrain.common.console import print_table

    rows = [row(record) for record in records]
    if as_json:
        print(json.dumps({"rows": rows, "notes": notes}, indent=2))
        return
    if rows:
        print_table(COLUMNS, rows)
    print("\n".join(notes))


def probe(
    matmul: Annotated[list[str] | None, typer.Option(metavar="SIZE", help=MATMUL_HELP)] = None,
    gram: Annotated[list[str] | None, typer.Option(metavar="SIZE", help=GRAM_HELP)] = None,
    ffn: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="TOKENSxHIDDENxNEURONS. May be repeated."),
    ] = None,
    spmm: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="TOKENSxOUTPUTSxINPUTS. May be repeated."),
    ] = None,
    model: Model = None,
    tokens: Tokens = 16384,
    device: Device = "auto",
    dtype: Dtype = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Measure which paths win on this machine, and keep the results in your atlas. Without sizes, a few usual ones."""
    from sparsetrain.atlas.records import own_file
    from sparsetrain.bench.ops import probe as probing
    from sparsetrain.common.devices import use_device

    place = use_device(device)
    dtype = usual_dtype(dtype, place)
    if not (matmul or gram or ffn or spmm or model):
        sides = (4096, 8192, 16384) if place.type == "cuda" else (512, 1024)
        matmul = [f"{side}x{side}x{side}" for side in sides]
        gram = [f"{side}x{sides[-1]}" for side in sides if dtype not in ("fp8", "int8")]
    sizes = {"matmul": matmul, "gram": gram, "ffn": ffn, "spmm": spmm}
    problems = [
        problem for op, texts in sizes.items() for problem in parse_problems(op, texts, dtype)
    ]
    if model:
        from sparsetrain.bench.ops.model_problems import model_problems

        problems += model_problems(model, tokens, dtype)
    records = probing.probe(list(dict.fromkeys(problems)), place, seconds)
    _show(records, [f"Stored {len(records)} measurement(s) in {own_file()}."], as_json)


def atlas(
    op: Annotated[str | None, typer.Option(help="Only matmul, gram, ffn or spmm.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only this type.", callback=given_dtype)] = None,
    gpu: Annotated[str | None, typer.Option(help="Only devices with this in their name.")] = None,
    wins: Annotated[bool, typer.Option("--wins", help="Only the paths that win.")] = False,
    model: Model = None,
    tokens: Tokens = 16384,
    total_tokens: Annotated[
        float, typer.Option(min=1, help="Over which --model's savings are counted.")
    ] = 1e12,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw speed-up against size.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where each path wins, and what that would save a model."""
    from sparsetrain.atlas.records import DIMENSIONS, libraries
    from sparsetrain.bench.ops import atlas_view
    from sparsetrain.bench.ops.products import DTYPES

    for option, value, known in (("--op", op, DIMENSIONS), ("--dtype", dtype, DTYPES)):
        if value is not None and value not in known:
            raise UserError(f"There is no {option} {value}. {suggest(value, known)}")
    records, notes = atlas_view.select(op, dtype, gpu), []
    if model:
        from sparsetrain.bench.ops.model_problems import model_problems
        from sparsetrain.common.devices import choose_device

        problems = model_problems(model, tokens, usual_dtype(dtype, choose_device("auto")))
        records = [record for record in records if atlas_view.problem_of(record) in problems]
        notes = [
            f"Over {total_tokens:.3g} tokens:",
            *atlas_view.savings(records, problems, total_tokens / tokens),
        ]
    if not records:
        notes = [
            f"The atlas has nothing of the kind. `sparsetrain probe{' --model' if model else ''}` measures it."
        ]
    records = [record for record in records if not wins or atlas_view.wins(record)]
    if others := sorted({record.libraries for record in records} - {libraries()}):
        notes.append(
            f"Measured with {' or '.join(others)}, and you have {libraries()}. Run `sparsetrain probe` anew."
        )
    if plot:
        atlas_view.plot(records, plot)
    _show(records, notes, as_json)
