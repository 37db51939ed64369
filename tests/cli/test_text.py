import codecs
import tracemalloc
import unicodedata

import numpy as np
import pytest

from funcrnn.cli import terminal, text

CLEAN = "Café “déjà vu” — 5 €\nnous avons passé la journée à la fenêtre\n" * 3


def read(tmp_path, content, **options):
    (tmp_path / "text").write_bytes(content)
    found = text.read_text(tmp_path / "text", **options)
    return "".join(found.alphabet[token] for token in found.tokens)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.setattr(text, "_CHUNK", 7)
    assert read(tmp_path, CLEAN.replace("\n", line_end).encode(encoding)) == CLEAN


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        *(
            ("Вечером мы долго сидели у окна и слушали, как идёт дождь.\n", name)
            for name in ("cp1251", "koi8-r", "cp866")
        ),
        ("今天晚上我们坐在窗户旁边，听了很长时间的雨声。\n", "gbk"),
        ("今日の夜は窓のそばに座って、長い間雨の音を聞いていました。\n", "shift_jis"),
    ],
)
def test_a_legacy_encoding(tmp_path, line, encoding):
    assert read(tmp_path, (line * 5).encode(encoding)) == line * 5


def test_the_whole_file_decides_its_encoding(tmp_path):
    late = "plain words\n" * 30_000 + "é"
    assert read(tmp_path, late.encode()) == late
    with pytest.raises(ValueError, match=r"not valid utf-8.*bad \\xe9"):
        read(tmp_path, b"a bad \xe9 byte", encoding="utf-8")


def test_accents_apart_and_files_joined_with_their_marks(tmp_path):
    assert read(tmp_path, unicodedata.normalize("NFD", CLEAN).encode("utf-8-sig") * 2) == CLEAN * 2


def test_a_named_encoding_and_a_large_alphabet(tmp_path):
    assert read(tmp_path, "привет".encode("koi8-r"), encoding="koi8-r") == "привет"
    many = "".join(map(chr, range(0x4E00, 0x4E00 + 300))) + "😀"
    assert read(tmp_path, many.encode()) == many


def test_a_character_costs_about_a_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 1 << 14)

    def peak(copies):
        (tmp_path / "text").write_text((CLEAN + "😀") * copies, encoding="utf-8")
        tracemalloc.start()
        try:
            return np.array(
                [len(text.read_text(tmp_path / "text", "utf-8").tokens), tracemalloc.get_traced_memory()[1]]
            )
        finally:
            tracemalloc.stop()

    characters, size = peak(20_000) - peak(1000)
    assert 0.9 < size / characters < 1.1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (np.arange(1000, dtype="<u2").tobytes(), "binary"),
        (np.arange(1000, dtype="<u4").tobytes(), "binary"),
        (bytes(range(1, 128)), "binary"),
        (CLEAN.encode("utf-16")[:-1], "--encoding"),
    ],
    ids=range(7),
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_control_characters_do_not_reach_a_terminal():
    assert terminal.escaped("a\x1b[2J\tb\x9b\r\n") == "a\\x1b[2J\tb\\x9b\\x0d\n"
