"""What a user would write in place of a command. Each imports only what it needs."""

import sys

import numpy as np
lazy import foolbox
lazy import joblib
lazy import spams
lazy import torch
lazy from PIL import Image
lazy from sklearn.ensemble import BaggingClassifier
lazy from sklearn.neural_network import MLPClassifier


def run(width: str, members: str, epochs: str) -> None:
    data = np.load("data.npz")
    member = MLPClassifier((int(width),), batch_size=128, max_iter=int(epochs), n_iter_no_change=99)
    bag = BaggingClassifier(member, int(members), n_jobs=-1).fit(data["x"], data["y"])
    print(bag.score(data["x_test"], data["y_test"]))
    joblib.dump(bag.set_params(n_jobs=None), "peer.joblib")


def predict() -> None:
    found = joblib.load("peer.joblib").predict_proba(np.load("data.npz")["x_test"])
    np.savetxt("peer.csv", found, "%.6g", ",")


def attack(epsilon: str) -> None:
    """100 steps of PGD on each member, which is a small part of what `jreg attack` tries."""
    data = np.load("data.npz")
    x, y = (torch.from_numpy(data[name][:1000]) for name in ("x_test", "y_test"))
    for member in joblib.load("peer.joblib").estimators_:
        first, last = (torch.nn.Linear(*kernel.shape) for kernel in member.coefs_)
        for layer, kernel, bias in zip(
            (first, last), member.coefs_, member.intercepts_, strict=True
        ):
            layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        network = torch.nn.Sequential(first, torch.nn.ReLU(), last).eval().requires_grad_(False)
        model = foolbox.PyTorchModel(network, (-9, 9))
        print(foolbox.attacks.LinfPGD(steps=100)(model, x, y, epsilons=float(epsilon))[2].sum())


def denoised(image: np.ndarray, sigma: float) -> np.ndarray:
    """Elad and Aharon's method, with SPAMS's learner, which sees as many patches as jreg's."""
    windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8))
    patches = windows.reshape(-1, 64)
    means, bound = patches.mean(1, keepdims=True), 64 * (1.15 * sigma) ** 2
    columns = (patches - means).T
    busy = np.asfortranarray(columns[:, (columns**2).sum(0) > bound])
    steps = 15 * min(busy.shape[1], 40_000) // 512
    atoms = spams.trainDL(busy, K=256, mode=4, lambda1=bound, iter=steps, verbose=False)
    codes = spams.omp(columns, atoms, L=32, eps=bound)
    restored = (codes.T @ atoms.T + means).reshape(windows.shape)
    total, count = 30 / sigma * image, np.full(image.shape, 30 / sigma)
    for down, across in np.ndindex(8, 8):
        place = np.s_[down : down + windows.shape[0], across : across + windows.shape[1]]
        total[place] += restored[:, :, down, across]
        count[place] += 1
    return total / count


def denoise(sigma: str) -> None:
    image = denoised(np.asarray(Image.open("noisy.png"), np.float32), float(sigma))
    Image.fromarray(image.clip(0, 255).round().astype(np.uint8)).save("peer.png")


if __name__ == "__main__":
    {job.__name__: job for job in (run, predict, attack, denoise)}[sys.argv[1]](*sys.argv[2:])
