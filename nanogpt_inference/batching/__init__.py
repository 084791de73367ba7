"""Generating, with continuous batching: samples come and go through the rows of one batch.

A `Job` checks its prompts and plans its sizes. The `Scheduler` decides what runs, the `ModelRunner`
runs it on a back end, and the `OutputProcessor` turns the new tokens into samples. The back end and
the runner belong to `gpt`, the `LanguageModel`, and outlive the job.

Start reading at scheduler.py. For one row with a draft model, speculation.py takes its place.
"""
