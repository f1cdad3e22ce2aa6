"""The command line. A command imports torch only when it runs, so that --help is quick."""
