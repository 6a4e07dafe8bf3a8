"""Train the network of `exact8 demo`, and write it and the held-out digits into the package.

pip install -e ".[train]"
python scripts/train_demo.py
"""

import io
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from train_demo_onnx import quantized_model

from exact8.demo.float_network import float_network
from exact8.demo.model import PIXEL_SCALE, evaluate

DESTINATION = Path(__file__).resolve().parents[1] / "src/exact8/demo/data"
TRAINING_DIGITS = 1200
CHANNELS, FEATURES = 32, 64
EPOCHS, BATCH = 40, 50


class Network(nn.Module):
    """Each layer is named for its node in `exact8.demo.model.NODES`."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, CHANNELS, 3, padding=1)
        self.residual = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.gate = nn.Conv2d(CHANNELS, CHANNELS, 1)
        self.reduced = nn.Conv2d(CHANNELS, CHANNELS, 3, stride=2, padding=1)
        self.hidden = nn.Linear(4 * 4 * CHANNELS, FEATURES)
        self.embedding = nn.Linear(FEATURES, FEATURES)
        self.logits = nn.Linear(FEATURES, 10)
        nn.init.constant_(self.gate.bias, 0.5)  # Half open, where the clamp passes a gradient.

    def forward(self, images):
        x = self.stem(images.permute(0, 3, 1, 2)).relu()
        x = (self.residual(x) + x).relu()
        x = self.reduced(x * self.gate(x).clamp(0, 1)).relu()
        x = self.hidden(x.permute(0, 2, 3, 1).flatten(1)).relu()
        return self.logits(self.embedding(x))


def distort(images):
    """Shift, shear and stretch each image a little, as another hand would."""
    transforms = torch.eye(2, 3) + 0.08 * torch.randn(len(images), 2, 3)
    planes = images.permute(0, 3, 1, 2)
    grid = functional.affine_grid(transforms, planes.shape, align_corners=False)
    return functional.grid_sample(planes, grid, align_corners=False).permute(0, 2, 3, 1)


def train(images, labels):
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=EPOCHS * len(images) // BATCH)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(network(distort(images[batch])), labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    return network


def export(network, images):
    """The parameters in the demo's layout, and each tensor's maximum over `images`."""
    network = network.half().float()  # As it is stored.
    parameters = {}
    for name, layer in network.named_children():
        weights = layer.weight.detach().numpy()
        parameters[f"{name}.weights"] = (weights.transpose(2, 3, 1, 0) if weights.ndim == 4 else weights.T).copy()
        parameters[f"{name}.bias"] = layer.bias.detach().numpy()
    tensors = evaluate(float_network(parameters), images)
    np.testing.assert_allclose(tensors["logits"], network(torch.from_numpy(images)).detach().numpy(), atol=1e-4)
    return parameters, {name: tensor.max() for name, tensor in tensors.items()}


def archive(arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def save(name, data):
    partial = DESTINATION / f"partial-{name}"
    partial.write_bytes(data)
    partial.replace(DESTINATION / name)
    print(f"Wrote {name}, {(DESTINATION / name).stat().st_size:,} bytes")


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    pixels, labels = digits.images[..., None].astype(np.uint8), digits.target
    images = pixels[:TRAINING_DIGITS] * np.float32(PIXEL_SCALE)
    network = train(torch.from_numpy(images), torch.from_numpy(labels[:TRAINING_DIGITS]))
    parameters, maxima = export(network, images)
    save("network.onnx", quantized_model(parameters, maxima).SerializeToString())
    save("float_weights.npz", archive({name: array.astype(np.float16) for name, array in parameters.items()}))
    held_out = {"images": pixels[TRAINING_DIGITS:], "labels": labels[TRAINING_DIGITS:].astype(np.uint8)}
    save("digits.npz", archive(held_out))


if __name__ == "__main__":
    main()
