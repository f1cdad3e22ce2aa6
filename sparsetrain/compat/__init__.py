"""Every use of another library's private API, in one module for each library. Internal.

tests/compat/ exercises each of them, so that a new version of a library fails there first, with the name that moved.
"""
