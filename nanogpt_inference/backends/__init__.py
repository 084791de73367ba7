"""How one kind of machine runs the model. Start reading at interface.py.

gpu.py and cpu.py call the fused kernels, which compute only plain GPT-2.
pytorch.py calls the model's own code, and whole_texts.py does so without any shortcut.
traced.py runs a recording of that code, to which tracing.py has added a KV cache.
"""
