"""Importing a public name on first use."""

import gc

import pytest

from sparsetrain.common.lazy import lazy_names


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_pauses_for_an_import_and_is_left_as_it_was(
    tmp_path, monkeypatch, was_enabled
):
    package = f"lazy_{was_enabled}"
    (tmp_path / package).mkdir()
    (tmp_path / package / "good.py").write_text("import gc\ncollecting = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    import_name = lazy_names(package, {"collecting": "good", "lost": "missing"})
    if not was_enabled:
        gc.disable()
    try:
        assert import_name("collecting") is False
        with pytest.raises(ModuleNotFoundError):
            import_name("lost")
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
