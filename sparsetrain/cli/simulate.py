"""`sparsetrain simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from sparsetrain.cli.options import ActivationSparsities, AsJson, Sparsities, sparsity_points
from sparsetrain.cli.sizes import parse_problems
from sparsetrain.common.errors import UserError


def _require(option: str, values: list[float], least: float, most: float) -> None:
    if wrong := [value for value in values if not least <= value <= most]:
        raise UserError(f"{option} is from {least:g} to {most:g}, not {wrong[0]:g}.")


def simulate(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A pruned model's folder or Hub name, with --layer."
        ),
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="The end of its name, such as layers.0.mlp.down_proj.")
    ] = None,
    size: Annotated[
        list[str] | None, typer.Option(help="OUTPUTSxINPUTS. Repeatable. [default: 5120x13824]")
    ] = None,
    sparsity: Sparsities = None,
    activation_sparsity: ActivationSparsities = None,
    register_share: Annotated[
        list[float] | None,
        typer.Option(help="Of the rows, summed in registers. Repeatable. [default: 0.5, 0 and 1]"),
    ] = None,
    stalls: Annotated[
        list[float] | None,
        typer.Option(
            help="Cycles that a decoder loses for every 8 rows. Repeatable. [default: 0, 0.5, 1 and 2]"
        ),
    ] = None,
    decoders: Annotated[int, typer.Option(min=1, max=4, help="In a multiprocessor.")] = 1,
    ports: Annotated[
        int, typer.Option(min=1, max=32, help="Of a scheduler's registers, for the sums.")
    ] = 2,
    multiprocessors: Annotated[
        int | None, typer.Option(min=1, max=1024, help="[default: an H100's 132]")
    ] = None,
    ghz: Annotated[float | None, typer.Option(help="Their clock. [default: 1.98]")] = None,
    tb_per_s: Annotated[
        float | None, typer.Option(help="The memory's ceiling. [default: 3.0]")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check the model against the output of bench spmspv --json."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what the proposed Sparse SIMT Core would gain in dual-sparse decoding. Needs no GPU."""
    if against and any((model, layer, size, sparsity, activation_sparsity, register_share, stalls)):
        raise UserError(
            "--against takes its layers from the file, without the extension. Give only the GPU's options."
        )
    if (model is None) != (layer is None):
        raise UserError("MODEL and --layer go together.")
    if model is not None and (size or sparsity):
        raise UserError("A model's layer has its own --size and --sparsity.")
    shares, stalls = register_share or [0.5, 0, 1], stalls or [0, 0.5, 1, 2]
    _require("--register-share", shares, 0, 1)
    _require("--stalls", stalls, 0, 1000)
    given: dict[str, Any] = {"multiprocessors": multiprocessors, "ghz": ghz, "tb_per_s": tb_per_s}

    from sparsetrain.simulator.job import Case, check, estimate, stored_layer
    from sparsetrain.simulator.multiprocessor import Core, Gpu

    gpu = replace(Gpu(), **{name: value for name, value in given.items() if value is not None})
    _require("--ghz", [gpu.ghz], 0.1, 10)
    _require("--tb-per-s", [gpu.tb_per_s], 0.01, 100)
    if against:
        return check(against, gpu).show(as_json)
    if model is not None and layer is not None:
        cases = stored_layer(model, layer, activation_sparsity)
    else:
        sizes = [
            problem.shape for problem in parse_problems("a layer", size or ["5120x13824"], "bf16")
        ]
        points = sparsity_points(sparsity, activation_sparsity)
        cases = [Case(outputs, inputs, *point) for outputs, inputs in sizes for point in points]
    settings = [(shares[0], lost) for lost in stalls] + [(share, stalls[0]) for share in shares[1:]]
    estimate(cases, gpu, [Core(*setting, decoders, ports) for setting in settings]).show(as_json)
