"""Scoring: the log-probabilities of given tokens, with nothing generated.

requests.py and token_file.py say which tokens are scored, and windows.py cuts them into windows.
scorer.py runs those on a back end, and scores.py makes the results. Start reading at scoring.py.
"""
