"""How one kind of machine runs the model. Start reading at interface.py."""
