"""Utilities that every other package uses: errors, files, console, devices and timing. Internal."""
