"""The interval of a share."""

import numpy as np


def wilson_interval(share: float, count: float) -> list[float]:
    """95%, for a share of `count` independent cases. Unlike a bootstrap's, it is not empty at 0 and at 1."""
    z = 1.959964
    centre, half = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / count), 0, 1).tolist()
