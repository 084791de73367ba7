"""How one kind of machine runs the model. Start reading at interface.py.

There are three back ends: pytorch.py calls the model's own code, and gpu.py and cpu.py call the
fused kernels. Those two run only plain GPT-2, and step_aside.py hands any other model to the first.
"""
