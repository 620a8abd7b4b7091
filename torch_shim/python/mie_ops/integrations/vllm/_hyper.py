"""DeepSeek-V4's hyper-connections, in the place of vLLM's three. A token has n streams: [T, n, hidden size]."""

import torch
from torch import Tensor, nn


class BeforeSublayer(nn.Module):
    def forward(
        self,
        residual: Tensor,
        fn: Tensor,
        hc_scale: Tensor,
        hc_base: Tensor,
        rms_eps: float,
        hc_pre_eps: float,
        sinkhorn_repeat: int,
        **_: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """How the sublayer's result will spread [T, n], how the streams will mix [T, n, n], and its input."""
        x, post, comb = torch.ops.mie_ops.hyper_connection.default(
            residual, fn, hc_scale, hc_base, sinkhorn_repeat, hc_pre_eps, rms_eps
        )
        return post, comb, x


class AfterSublayer(nn.Module):
    def forward(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return torch.bmm(comb.mT, residual.float()).addcmul_(post.unsqueeze(2), x.unsqueeze(1)).to(x.dtype)


class BeforeHead(nn.Module):
    def forward(self, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, rms_eps: float, eps: float) -> Tensor:
        x: Tensor = torch.ops.mie_ops.hyper_connection.default(
            streams, fn, scale, base, epsilon=eps, norm_epsilon=rms_eps
        )[0]
        return x
