"""What bench.py needs beside its timing loop: the peers, a whole job, the floor and the report.

Start reading at runners.py.
"""
