"""A GPU's energy meter."""

import torch


def joules(device: torch.device) -> float | None:
    """What the whole board has used so far, or None if NVML cannot say. It moves only a few times a second."""
    if device.type != "cuda" or torch.version.hip:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        board = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(board) / 1e3
    except pynvml.NVMLError:
        return None
