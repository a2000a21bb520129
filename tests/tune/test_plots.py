"""The progress bar and the plot of each finder."""

import matplotlib.pyplot as plt
import pytest

from fastbatch import dls_from_dsets
from tests.helpers.support import Noisy, learner


@pytest.mark.parametrize("finder", ["bs_find", "workers_find"])
def test_a_finder_shows_a_bar_and_marks_its_suggestion(finder, capsys):
    plt.close("all")
    find = getattr(learner(dls_from_dsets(Noisy(8), Noisy(8), bs=4)), finder)
    find(time_limit=1e-6, show_plot=False)
    assert not plt.get_fignums()
    found = find(time_limit=600)
    assert "█" in capsys.readouterr().out
    marked = {line.get_label(): line.get_xdata()[0] for ax in plt.gcf().axes for line in ax.lines}
    assert marked[f"{found._fields[0]}={found[0]}"] == found[0]
    plt.close("all")
