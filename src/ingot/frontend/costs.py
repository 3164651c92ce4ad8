"""Which table the front end weighs its choices by."""

import torch

from ingot.machines import cpu_table, gpu_tables
from ingot.machines.costs.frontend import FrontendCosts
from ingot.runtime.devices import target_for


def costs_on(device: str | torch.device) -> FrontendCosts:
    """The tensors' device decides, and not the target, since the alternative is ATen's kernel on that device."""
    if torch.device(device).type != "cuda":
        return cpu_table().frontend
    if not torch.cuda.is_available():  # fake tensors, whose graph can be planned without a card
        return gpu_tables()["sm_90a"].frontend
    return target_for(str(device), "auto").machine.frontend
