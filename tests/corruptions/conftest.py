import numpy as np
import pytest


@pytest.fixture(scope="session")
def corrupt_reference():
    """A seeded wrapper of `imagecorruptions.corrupt`, with divalign's argument order."""
    package = pytest.importorskip(
        "imagecorruptions", reason="needs the frost extra", exc_type=ImportError
    )

    def corrupt(image, name, severity, seed=0):
        np.random.seed(seed)  # noqa: NPY002
        seed_argument = {"seed": seed} if name in ("glass_blur", "impulse_noise") else {}
        return package.corrupt(image, severity, name, **seed_argument)

    return corrupt


@pytest.fixture(scope="session")
def sample_image():
    """A 111 x 157 image with gradients, sharp edges between pure colours, a grey ramp and noise."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:111, :157]
    image = np.dstack([x * 1.6, y * 2.3, 128 + 100 * np.sin(x / 9 + y / 5)]).astype(np.uint8)
    image[:54, :72] = np.kron(rng.integers(0, 2, (6, 8, 3)) * 255, np.ones((9, 9, 1)))
    image[70:, 100:] = rng.integers(0, 256, (41, 57, 3))
    image[60:66] = np.linspace(0, 255, 157)[:, None]
    image.flags.writeable = False
    return image
