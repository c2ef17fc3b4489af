"""CLIP's ResNet (Radford et al., 2021), without its attention pool.

It departs from the classic one in its stem of three convolutions, and in shrinking a feature map
by averaging where that one strides.
"""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.nn import relu

from jaxmodels.layers.convolution import Convolution, FeatureMap, average_pool
from jaxmodels.layers.norms import BatchNorm
from jaxmodels.layers.stack.call import run_module
from jaxmodels.sharding.parameters import Builder


class Bottleneck(nnx.Module):
    """Narrows to `planes` channels, mixes neighbours, widens fourfold, and adds its input."""

    def __init__(self, make: Builder, inputs: int, planes: int, shrink: int) -> None:
        self.conv1 = Convolution(make, inputs, planes, 1)
        self.bn1 = BatchNorm(make, planes)
        self.conv2 = Convolution(make, planes, planes, 3)
        self.bn2 = BatchNorm(make, planes)
        self.conv3 = Convolution(make, planes, 4 * planes, 1)
        self.bn3 = BatchNorm(make, 4 * planes, scale=0)  # so a new block passes its input along
        self.downsample: nnx.List = nnx.List()  # of the shortcut, where the channels change
        if inputs != 4 * planes:
            self.downsample.append(Convolution(make, inputs, 4 * planes, 1))
            self.downsample.append(BatchNorm(make, 4 * planes))
        self.shrink = shrink

    def __call__(self, x: FeatureMap) -> FeatureMap:
        y = relu(self.bn1(self.conv1(x)))
        y = relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(average_pool(y, self.shrink)))
        x = average_pool(x, self.shrink)
        for layer in self.downsample:
            x = layer(x)
        return relu(x + y)


class ResNet(nnx.Module):
    """Maps an image to a grid 32 times as coarse, of 32 * `width` channels."""

    def __init__(self, make: Builder, depths: Sequence[int], width: int) -> None:
        half = width // 2
        self.conv1 = Convolution(make, 3, half, 3, stride=2)
        self.bn1 = BatchNorm(make, half)
        self.conv2 = Convolution(make, half, half, 3)
        self.bn2 = BatchNorm(make, half)
        self.conv3 = Convolution(make, half, width, 3)
        self.bn3 = BatchNorm(make, width)

        def stage(inputs: int, planes: int, shrink: int, depth: int) -> nnx.List:
            rest = (Bottleneck(make, 4 * planes, planes, 1) for _ in range(depth - 1))
            return nnx.List([Bottleneck(make, inputs, planes, shrink), *rest])

        self.layer1 = stage(width, width, 1, depths[0])
        self.layer2 = stage(4 * width, 2 * width, 2, depths[1])
        self.layer3 = stage(8 * width, 4 * width, 2, depths[2])
        self.layer4 = stage(16 * width, 8 * width, 2, depths[3])
        self.layout = make.layout
        self.rematerialize = False  # whether the backward pass computes each block again

    @jax.named_scope("resnet")
    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = relu(self.bn1(self.conv1(x)))
        x = relu(self.bn2(self.conv2(x)))
        x = average_pool(relu(self.bn3(self.conv3(x))), 2)
        for index, block in enumerate([*self.layer1, *self.layer2, *self.layer3, *self.layer4]):
            x = run_module(
                f"blocks.{index}", block, x, layout=self.layout, rematerialize=self.rematerialize
            )
        return x
