"""A decoder of your own around SentinelAttentionCell: it trains on whole captions, and decodes
word by word."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm import SentinelAttentionCell

START = 0


class Decoder(nn.Module):
    def __init__(self, words: int, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, size)
        self.cell = SentinelAttentionCell(size, size)
        self.classifier = nn.Linear(size, words)

    def forward(self, regions: Tensor, captions: Tensor) -> Tensor:
        """The logits of each word of `captions` (B,T), given regions (B,N,size)."""
        before = F.pad(captions[:, :-1], (1, 0), value=START)
        out, _, _ = self.cell.sequence(self.embedding(before), regions)
        return self.classifier(out)

    @torch.no_grad()
    def decode(self, regions: Tensor, length: int) -> Tensor:
        keys, state = self.cell.project(regions), None
        words = [torch.full((len(regions),), START)]
        for _ in range(length):
            out, _, state = self.cell(self.embedding(words[-1]), regions, state, keys=keys)
            words.append(self.classifier(out).argmax(-1))
        return torch.stack(words[1:], 1)


def main() -> None:
    model = Decoder(words=20, size=32)
    regions, captions = torch.randn(4, 9, 32), torch.randint(1, 20, (4, 6))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(100):
        loss = F.cross_entropy(model(regions, captions).mT, captions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"loss: {loss.item():.3f}")
    print("same captions:", torch.equal(model.decode(regions, 6), captions))


if __name__ == "__main__":
    main()
