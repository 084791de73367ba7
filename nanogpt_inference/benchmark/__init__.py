"""What bench.py measures beside the engines, and how it reports."""
