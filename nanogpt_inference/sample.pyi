from sample import *  # noqa: F403
