"""The linear layer of both networks."""

from torch import Tensor, nn

from ._kernels.linear import linear


class Linear(nn.Linear):
    """`torch.nn.Linear`, which on a CPU takes a faster matrix product where there is one."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
