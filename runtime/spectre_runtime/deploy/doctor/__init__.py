"""Checks of this machine and its build tools."""
