"""Data as users hold it: checked, and described to the backends without a copy where one can be avoided."""
