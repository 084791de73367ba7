"""The machinery behind sample.py and bench.py."""
