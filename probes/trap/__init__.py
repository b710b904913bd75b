"""Tallies of the instructions that meet a subnormal, taken by trapping them (kernels/csrc/trap.c)."""
