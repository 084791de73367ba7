"""Scoring: the log-probabilities of given tokens, with nothing generated.

requests.py says which tokens are scored, scoring.py cuts them into windows, and scorer.py runs
those on a back end. Start reading at scoring.py.
"""
