"""Each module defines one `Objective`, a method: `my_method.py` is `--method my-method`."""
