"""Generating, with continuous batching: samples come and go through the rows of one batch.

A `Job` checks its prompts and plans its sizes. The `Scheduler` decides what runs, the `ModelRunner`
runs it on a back end, and the `OutputProcessor` turns the new tokens into samples.

The top-level model.py has two names that these use. An `Engine` is a choice of prefill, decode and
sampler functions. A `Decoder` owns a model, an engine, and the cache and graphs that go with them.

Start reading at scheduler.py. For one row with a draft model, speculation.py takes its place.
"""

from nanogpt_inference.old_names import old_modules_of

__path__.append(old_modules_of("batching"))
