"""Calibration: token samples, their activations in a streamed model, and each layer's Hessian."""
