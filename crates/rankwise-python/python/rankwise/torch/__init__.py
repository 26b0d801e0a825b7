"""The PyTorch backend. Importing this registers it:

import rankwise.torch
torch.distributed.init_process_group("rankwise")
"""

from ._registration import register

__all__ = ["register"]

register()
