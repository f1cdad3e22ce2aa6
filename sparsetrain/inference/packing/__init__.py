"""Prepare a model for decoding: choose a weight format for each layer, and swap the layers."""
