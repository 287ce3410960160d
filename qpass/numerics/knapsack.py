"""The multiple-choice knapsack: one option from each list, for the least loss at each total size."""

from collections.abc import Sequence

import numpy as np

# Totals whose sizes differ by less than this share count as one, which bounds the work.
_RESOLUTION = 2e-4


class Frontier:
    """The totals that no other beats in both, with `sizes` rising and `losses` falling."""

    def __init__(self, lists: Sequence[Sequence[tuple[float, float]]]) -> None:
        """Each option is a size above zero, and a loss."""
        self.sizes, self.losses = np.zeros(1), np.zeros(1)
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []  # For each total: the one before it, and the option.
        for options in lists:
            own = np.array(options, float)
            sizes, losses = np.add.outer(self.sizes, own[:, 0]).ravel(), np.add.outer(self.losses, own[:, 1]).ravel()
            order = np.lexsort((losses, sizes))
            lowest = np.minimum.accumulate(losses[order])
            order = order[np.diff(lowest, prepend=np.inf) < 0]
            is_kept = np.diff(np.log(sizes[order]) // _RESOLUTION, append=np.inf) > 0
            is_kept[0] = True  # The smallest of all.
            order = order[is_kept]
            self.sizes, self.losses = sizes[order], losses[order]
            self._steps.append(np.divmod(order, len(own)))

    def options(self, total: int) -> list[int]:
        """Which option of each list makes up the total at this index."""
        chosen = []
        for before, option in reversed(self._steps):
            chosen.append(int(option[total]))
            total = before[total]
        return chosen[::-1]
