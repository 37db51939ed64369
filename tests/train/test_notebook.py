"""What a notebook shows."""

import re

import numpy as np
import optax
import pytest

import funcrnn as fr

HOSTILE = "<script>\x1b"


def fit(**options):
    def loss(w, x):
        return {"loss": (w - x) ** 2, HOSTILE: w}

    return fr.fit(loss, 0.0, optax.sgd(0.1), [1.0, 1.0], validation=[1.0], **options)


def test_the_bar_has_the_epoch_and_every_metric_and_the_history_is_a_short_table(capsys):
    _, history = fit(epochs=30)
    bar = capsys.readouterr().err.split("\r")[-1]
    assert re.search(r"epoch 30/30.*loss \S+, <script>\\x1b 1.000, validation \S+, validation <script>", bar)
    page = history._repr_html_()
    assert page.count("<tr>") == 9 and "validation loss" in page and ">60<" in page and HOSTILE[:-1] not in page


def test_an_interrupted_run_keeps_its_result_and_can_stop_the_cells_after_it():
    def interrupt(params, history):
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning, match="interrupted"):
        w, history = fit(epochs=30, callback=interrupt, progress=False)
    assert w == pytest.approx(1 - 0.8**10)
    with pytest.raises(KeyboardInterrupt, match="after step 10"):
        history.raise_if_cut_short()
    history.stopped = "patience"
    history.raise_if_cut_short()


def test_models_summaries_and_checkpoints_are_short_tables():
    params = {HOSTILE: np.ones((300, 300))}
    summary, saved = fr.summary(params), fr.Checkpoint(params, metadata={HOSTILE: [0] * 1000})
    assert isinstance(summary, str) and repr(summary) == str(summary)
    assert "90,000" in repr(saved) and len(repr(saved)) < 300
    for shown in (summary, saved, fr.stack(**{HOSTILE: fr.gru(2)})):
        page = shown._repr_html_()
        assert page.startswith("<table>") and "&lt;script&gt;" in page and page.isprintable() and len(page) < 800
