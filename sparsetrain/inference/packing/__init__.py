"""Prepare a model for decoding: choose a weight format for each layer, and swap the layers.

`plan.py` decides and changes nothing, and `prepare.py` carries the plan out.
"""
