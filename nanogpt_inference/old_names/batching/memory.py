from nanogpt_inference.backends.memory import *  # noqa: F403
from nanogpt_inference.old_names._dropped import rows_that_fit  # noqa: F401
