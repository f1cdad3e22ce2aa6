"""The atlas, which says what path of an op is fastest for a device, a size and a sparsity.

It combines built-in cost models with measurements: those that ship with the package, and those
that `sparsetrain probe` makes on the user's machine. This package is internal.
"""
