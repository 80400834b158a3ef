"""Draws the pictures of first-steps.md, by running its programs: python docs/build_pictures.py"""

import contextlib
import re
from pathlib import Path

import matplotlib

with (
    contextlib.chdir(Path(__file__).parent),
    matplotlib.rc_context({"figure.figsize": (6, 3), "savefig.bbox": "tight"}),
):
    exec("\n".join(re.findall(r"```python\n(.*?)```", Path("first-steps.md").read_text("utf-8"), re.DOTALL)), {})
