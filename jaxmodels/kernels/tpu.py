"""XLA on a TPU, where the plain forms serve."""

from jaxmodels.kernels.reference import Platform


class Tpu(Platform):
    decode_key_block = 1024
