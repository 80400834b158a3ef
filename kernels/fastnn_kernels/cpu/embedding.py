"""A predictor's pickle of format version 1 names this module first, so this is where it finds its migration."""

import fastnn  # noqa: F401
