from bench import *  # noqa: F403
