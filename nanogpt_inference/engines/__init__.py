"""Which engine can run this model, as it is now, on this machine. Start reading at choice.py.

A result must be what the model's own `forward` gives. The fused kernels never run that, so they
serve only a model that is plain GPT-2. Any other runs its own code, with the KV cache if that gives
the same logits.
"""
