import threading

from blockdraft import console


def test_work_of_unknown_length_keeps_saying_how_far_it_is(capsys, monkeypatch):
    monkeypatch.setattr(console, "LOG_SECONDS", 0.001)
    asked = threading.Event()

    def detail():
        asked.set()
        return "7 records."

    with console.working("Reading a", detail):
        assert asked.wait(60)
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert first == "Reading a"
    assert second.endswith("so far. 7 records.")
