"""Trains a small neural network to read handwritten digits, and keeps its best checkpoint.

The data is "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository), as scikit-learn ships it.
"""

import argparse
import os
import pickle
import shutil
import subprocess
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from tqdm import trange


def visible_gpus() -> str:
    """The model is small enough for a CPU. This shows what a bigger one would be given."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen == "" or not shutil.which("nvidia-smi"):
        return "none"
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    names = subprocess.check_output([*query, *([f"--id={chosen}"] if chosen else [])], text=True)
    return ", ".join(names.splitlines())


def save(model: MLPClassifier, path: Path) -> None:
    # A stop may come at any moment, and must not leave half a checkpoint.
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(model))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=150)
    epochs = parser.parse_args().epochs
    checkpoint = Path(os.environ.get("CHECKPOINTS", "."), "digits.pickle")
    print(f"GPUs: {visible_gpus()}")

    pixels, digits = load_digits(return_X_y=True)
    train_x, held_x, train_y, held_y = train_test_split(pixels / 16, digits, random_state=0)
    model = MLPClassifier(hidden_layer_sizes=(256, 128), batch_size=32, random_state=0)
    best = 0.0
    for _ in (bar := trange(epochs, unit="epoch")):
        model.partial_fit(train_x, train_y, classes=range(10))
        if (accuracy := model.score(held_x, held_y)) > best:
            best = accuracy
            save(model, checkpoint)
        bar.set_postfix(loss=f"{model.loss_:.4f}", best=f"{best:.3f}", refresh=False)
    print(f"Best validation accuracy: {best:.3f}. Checkpoint: {checkpoint}")


if __name__ == "__main__":
    main()
