"""`bench quality`: a study of the loss that each arm reaches, against tokens and against time.

An arm is a variant of one config. study.py plans and trains its runs, results.py stores each
finished run as a small JSON file, and comparison.py turns a folder of such files into a report.
"""
