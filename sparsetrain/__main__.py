"""Run the program as `python -m sparsetrain`."""

from sparsetrain.cli.main import main

main()
