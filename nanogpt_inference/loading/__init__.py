"""From a checkpoint, a Hugging Face folder or a live module to a model and its tokenizer.

Start reading at checkpoint.py. half.py and int8.py round the weights, and encoding.py tokenises.
"""
