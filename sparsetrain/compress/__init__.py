"""Calibration, Hessians and GPTQ."""
