"""Builds, tests, sanitizes and times the GPU backends, and writes one report: `make gpu-check`.

`plan` lists the commands, `runner` shares the time among them, and `report` gathers what they
print. Most of them are `jobs`. docs/gpu.md is the manual.
"""
