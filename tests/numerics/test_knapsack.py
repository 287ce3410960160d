import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpass.numerics.knapsack import Frontier

OPTIONS = st.lists(st.tuples(st.integers(1, 100), st.integers(0, 1000)), min_size=1, max_size=4)


@given(st.lists(OPTIONS, min_size=1, max_size=5))
def test_the_frontier_is_that_of_trying_every_mix(lists):
    totals = {tuple(map(sum, zip(*mix, strict=True))) for mix in itertools.product(*lists)}
    unbeaten = [a for a in sorted(totals) if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in totals)]
    frontier = Frontier(lists)
    assert list(zip(frontier.sizes, frontier.losses, strict=True)) == unbeaten
    for index, total in enumerate(unbeaten):
        mix = [options[chosen] for options, chosen in zip(lists, frontier.options(index), strict=True)]
        assert tuple(map(sum, zip(*mix, strict=True))) == pytest.approx(total)
