"""Every use of another library's private API, in one module for each library. Internal.

tests/compat/ exercises each use, so a library's new version fails there first, and the failing test
names what moved.
"""
