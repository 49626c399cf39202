"""The vision transformers of "Killing Two Birds with One Stone" (An, 2022).

There is no class token: all tokens are flattened into the projection. Attributes are named as
arcface_torch names its parameters, so state dicts move both ways.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.backbones.base import Backbone

# The width, the depth, a patch's side, the MLP's width in widths, and the heads.
SHAPES = {
    "vit_t": (256, 12, 9, 4, 8),
    "vit_s": (512, 12, 9, 4, 8),
    "vit_b": (512, 24, 9, 4, 8),
    "vit_l": (768, 24, 9, 4, 8),
    "cvlface_vit_s": (512, 12, 8, 5, 8),
    "cvlface_vit_b": (512, 24, 8, 3, 16),
}


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (N, heads, tokens, the rest)
            for part in self.qkv(tokens).chunk(3, dim=2)
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attn = _Attention(width, heads)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, hidden), act=nn.ReLU6(), fc2=nn.Linear(hidden, width))
        )
        self.drop_path = drop_path

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self._drop_samples(self.attn(self.norm1(tokens)))
        return tokens + self._drop_samples(self.mlp(self.norm2(tokens)))

    def _drop_samples(self, branch: Tensor) -> Tensor:
        if not self.training or self.drop_path == 0:
            return branch
        return branch * functional.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)


class VisionTransformer(Backbone):
    """`drop_path` is the last block's rate. `mask_ratio` of the patches are hidden in training."""

    def __init__(
        self,
        shape: tuple[int, int, int, int, int],
        /,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        drop_path: float = 0.05,
        mask_ratio: float = 0.0,
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        width, depth, patch, widening, heads = shape
        self.patches = (image_size // patch) ** 2
        self.visible_patches = max(1, int(self.patches * (1 - mask_ratio)))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch, patch)))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, self.patches, width))
        mask_token = 0.02 * torch.randn(1, 1, width)
        # As a parameter that nothing uses, it would make DDP wait for its gradient.
        masks = self.visible_patches < self.patches
        self.mask_token = nn.Parameter(mask_token) if masks else nn.Buffer(mask_token)
        self.blocks = nn.ModuleList(
            _Block(width, widening * width, heads, drop_path * index / max(1, depth - 1))
            for index in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.feature = nn.Sequential(
            nn.Linear(self.patches * width, width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, embedding_dim, bias=False),
            nn.BatchNorm1d(embedding_dim, eps=2e-5),
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def extract(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed
        if self.training and self.visible_patches < self.patches:
            order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(dim=1)
            visible = order[:, : self.visible_patches, None].expand(-1, -1, tokens.shape[2])
            encoded = self._encode(tokens.gather(1, visible))
            tokens = self.mask_token.expand_as(tokens).scatter(1, visible, encoded)
        else:
            tokens = self._encode(tokens)
        return self.dropout(tokens.flatten(1))

    def project(self, features: Tensor) -> Tensor:
        return self.feature(features)

    def _encode(self, tokens: Tensor) -> Tensor:
        return self.norm(self.run_blocks(self.blocks, tokens))
