"""Prefix caching: tokens that several texts begin with run once, and are stored once.

Start reading at finding.py, which finds a job's prefixes. cache.py holds their keys and values.
"""
