"""Generating, with continuous batching: samples come and go through the rows of one batch.

A `Job` checks its prompts and plans its sizes. The `Scheduler` decides what runs, the `ModelRunner`
runs it on a back end, and the `OutputProcessor` turns the new tokens into samples.
Start reading at scheduler.py.
"""

from nanogpt_inference.old_names import old_modules_of

__path__.append(old_modules_of("batching"))
