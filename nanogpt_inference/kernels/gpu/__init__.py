"""The Triton kernels. Start reading at forward.py, which calls them in the model's order.

launch.py says how kernels overlap, and tiles.py has every choice that was tuned.
"""
