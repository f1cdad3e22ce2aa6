"""`sparsetrain doctor`: which kernels can run on this machine, and whether their results are right.

`machine.py` describes the machine. `checks.py` lists the checks, each of which runs a test case
from `cases.py` on one backend. `runner.py` runs the checks and prints their results.
"""
