"""Kernel fusion: GPT-2's passes and its sampler, in Triton for a GPU and in C for a CPU.

Only `backends/` calls them. Start reading at gpu/forward.py, or at cpu/forward.c.
"""
