"""The trainer behind `sparsetrain train`. This package is internal: use the command line.

To follow a run, read these modules in order:

1. distributed/launch.py starts this node's ranks.
2. run.py is what each rank does: it checks the config, opens the run's folder and calls Lightning.
3. module.py is the LightningModule, with the model, the batches, the optimizer and the schedule.

run.py gets the text, the architecture and any pretrained weights from inputs.py, and the device and
precision from hardware.py. checkpoints.py, validation.py, display.py and distributed/stopping.py
hold its own callbacks. zero/ adds DeepSpeed, and dry_run.py answers `--dry-run`.
"""
