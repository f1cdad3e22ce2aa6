"""The `sparsetrain simulate` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from sparsetrain.cli.options import ActivationSparsities, AsJson, Sparsities, sparsity_points
from sparsetrain.cli.sizes import parse_layer_sizes
from sparsetrain.common.errors import UserError


def _check_range(option: str, values: list[float], minimum: float, maximum: float) -> None:
    for value in values:
        if not minimum <= value <= maximum:
            raise UserError(f"{option} must be from {minimum:g} to {maximum:g}, not {value:g}.")


def simulate(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A pruned model's folder or Hub name. It needs --layer."
        ),
    ] = None,
    layer: Annotated[
        str | None,
        typer.Option(help="The end of a layer's name in MODEL, such as layers.0.mlp.down_proj."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(help="A random layer's OUTPUTSxINPUTS. Repeatable. [default: 5120x13824]"),
    ] = None,
    sparsity: Sparsities = None,
    activation_sparsity: ActivationSparsities = None,
    register_share: Annotated[
        list[float] | None,
        typer.Option(
            help="The fraction of rows that accumulate in registers. Repeatable. "
            "[default: 0.5, 0 and 1]"
        ),
    ] = None,
    stalls: Annotated[
        list[float] | None,
        typer.Option(
            help="The cycles that a decoder loses for every 8 rows. Repeatable. "
            "[default: 0, 0.5, 1 and 2]"
        ),
    ] = None,
    decoders: Annotated[int, typer.Option(min=1, max=4, help="The decoders in each SM.")] = 1,
    ports: Annotated[
        int,
        typer.Option(
            min=1, max=32, help="The ports for accumulators in each scheduler's register file."
        ),
    ] = 2,
    multiprocessors: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="The number of SMs. [default: an H100's 132]"),
    ] = None,
    ghz: Annotated[float | None, typer.Option(help="The SM clock. [default: 1.98]")] = None,
    tb_per_s: Annotated[
        float | None, typer.Option(help="The peak memory bandwidth. [default: 3.0]")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check the simulator against the output of bench spmspv --json."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate the proposed Sparse SIMT Core.

    Estimates what that hardware would gain in dual-sparse decoding. It needs no GPU.
    """
    if against and any((model, layer, size, sparsity, activation_sparsity, register_share, stalls)):
        raise UserError(
            "--against takes its layers from the file, and simulates them without the Core. "
            "Give only the GPU's options."
        )
    if (model is None) != (layer is None):
        raise UserError("Give MODEL and --layer together, or neither.")
    if model is not None and (size or sparsity):
        raise UserError("A model's layer has its own --size and --sparsity. Leave those out.")
    register_shares = register_share or [0.5, 0, 1]
    stalls = stalls or [0, 0.5, 1, 2]
    _check_range("--register-share", register_shares, 0, 1)
    _check_range("--stalls", stalls, 0, 1000)

    from sparsetrain.simulator import estimate
    from sparsetrain.simulator.sm import GpuSpec, SimtCoreSpec

    options: dict[str, Any] = {"multiprocessors": multiprocessors, "ghz": ghz, "tb_per_s": tb_per_s}
    gpu = GpuSpec(**{name: value for name, value in options.items() if value is not None})
    _check_range("--ghz", [gpu.ghz], 0.1, 10)
    _check_range("--tb-per-s", [gpu.tb_per_s], 0.01, 100)
    if against:
        estimate.check_against_measurements(against, gpu).show(as_json)
        return

    if model is not None and layer is not None:
        layers = estimate.load_model_layer(model, layer, activation_sparsity)
    else:
        layers = [
            estimate.SimulatedLayer(outputs, inputs, *sparsities)
            for outputs, inputs in parse_layer_sizes(size or ["5120x13824"])
            for sparsities in sparsity_points(sparsity, activation_sparsity)
        ]
    # Vary one setting at a time, starting from the first value of each.
    base = SimtCoreSpec(
        register_share=register_shares[0], stalls=stalls[0], decoders=decoders, ports=ports
    )
    cores = [replace(base, stalls=cycles) for cycles in stalls]
    cores += [replace(base, register_share=share) for share in register_shares[1:]]
    estimate.estimate_core_gain(layers, gpu, cores).show(as_json)
