"""From a checkpoint, a Hugging Face folder or a live module to a model and its tokenizer.

Start reading at checkpoint.py. half.py rounds the weights, and encoding.py tokenises.
"""
