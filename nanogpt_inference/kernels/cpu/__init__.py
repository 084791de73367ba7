"""The C kernel, in which a whole step or prefill is one call. Start reading at forward.c.

build.py compiles it on first use, and calls.py hands it torch's tensors.
"""
