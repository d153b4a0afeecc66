"""What NVFLARE knows of GPUs: the cards that a site can offer, and what it has allotted to a job."""

import os

from nvflare.apis.fl_context import FLContext
from nvflare.fuel.utils.gpu_utils import get_host_gpu_memory_total
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

from fedlens.errors import FedlensError
from fedlens.flare.internals import job_meta
from fedlens.flare.job import GPU_MEMORY, MEMORY_PROPERTY


def memory_to_offer(gpus: int) -> int:
    """Return the whole GiB that each of the offered cards has. NVFLARE does not start a site that offers more."""
    try:
        cards = get_host_gpu_memory_total("MiB")
    except Exception as error:  # NVFLARE raises the bare class
        raise FedlensError(f"nvidia-smi does not tell the GPUs' memory: {error}. Nothing was changed.") from None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if all(number.isdecimal() for number in visible):
        cards = [cards[int(number)] for number in visible if int(number) < len(cards)]
    if len(cards) < gpus:
        raise FedlensError(
            f"--gpus is {gpus}, and nvidia-smi finds {len(cards)} on this machine, so the site would not start. "
            "Nothing was changed."
        )
    return int(min(cards[:gpus]) // 1024)


def allotted(fl_ctx: FLContext) -> tuple[bool, float | None]:
    """Tell whether this site's job has a GPU, which is then the first that it sees, and how many GiB of it."""
    meta = job_meta(fl_ctx)
    asked = get_resource_manager_spec(meta, fl_ctx.get_identity_name())
    if not asked.get("num_of_gpus"):
        return False, None
    return True, asked.get(GPU_MEMORY) or meta.get("custom_props", {}).get(MEMORY_PROPERTY)
