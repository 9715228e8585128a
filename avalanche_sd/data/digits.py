"""The 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI)."""

import numpy as np

from avalanche_sd.data.images import DataSet, Images

SHAPE = (1, 16, 16)


def load_digits() -> DataSet:
    """Load the digits, enlarged to 16 x 16. Every fifth image of each class is a test image."""
    from sklearn import datasets  # slow to import

    bundled = datasets.load_digits()
    # At 8 x 8, the first task would fill the input space and leave nothing to learn with.
    pixels = bundled.images.repeat(2, axis=1).repeat(2, axis=2) * 255 / 16
    images = Images(pixels.round().astype(np.uint8)[:, None], bundled.target.astype(np.int64))
    rows = images.labels.argsort(kind="stable")
    test = np.arange(len(rows)) % 5 == 0
    return DataSet.of(images.take(rows[~test]), images.take(rows[test]), "bundled")
