"""Finding the platform, and so the kernels, for the devices of a mesh."""

from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.platform import Platform
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import Layout

_PLATFORMS = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu}


def platform_of(layout: Layout) -> Platform:
    """By the mesh and not JAX's default device, so that one can compile for an absent device."""
    device = layout.device_type
    return _PLATFORMS.get(device.platform, Platform)(device)
