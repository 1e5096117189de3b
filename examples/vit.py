"""Puts a GridLSTMBlock between the blocks of a ViT that has class and register tokens."""

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer

from gridlstm import GridLSTMBlock


def main() -> None:
    model = VisionTransformer(
        64, 8, num_classes=4, embed_dim=48, depth=2, num_heads=2, reg_tokens=4
    )
    images, labels = torch.randn(4, 3, 64, 64), torch.arange(4)
    before = model(images)

    block = GridLSTMBlock(48, grid_size=model.patch_embed.grid_size)
    model.blocks.insert(1, block)
    print("same outputs:", torch.equal(model(images), before))

    optimizer = torch.optim.Adam(block.parameters(), lr=1e-3)
    for _ in range(5):
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss: {loss.item():.3f}")


if __name__ == "__main__":
    main()
