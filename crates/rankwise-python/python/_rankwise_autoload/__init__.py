"""Each `import torch` runs this. It lies outside `rankwise`, so that none of that loads unasked."""

import os


def follow_environment() -> None:
    asked = os.environ.get("RANKWISE_REPLACE", "").strip().strip("\"'")
    if not asked:
        return
    if asked.lower() != "gloo":
        raise ValueError(f'RANKWISE_REPLACE: {asked!r} won\'t do; it can only be "gloo"')
    from rankwise.torch._registration import replace_gloo

    replace_gloo()
