from .surface import parameters, promised, surface


def test_nothing_that_was_promised_is_gone():
    now = surface()
    optional = {f"{line.partition('=')[0]} (required)" for line in now if line.startswith("command ")}
    gone = sorted(promised() - now - optional)  # A flag may cease to be required.
    assert not gone, "Users' programs rely on these; see docs/releasing.md:\n" + "\n".join(gone)


def test_everything_public_is_on_the_list():
    new = sorted(surface() - promised())
    assert not new, "To keep these for good, run: python -m tests.release.surface\n" + "\n".join(new)


def test_an_added_argument_keeps_the_old_lines_and_a_break_does_not():
    def keeps(function):
        return set(parameters("f", lambda a, b=1, *, c=2: 0)) <= set(parameters("f", function))

    assert keeps(lambda a, b=1, more=0, *, other=0, c=2: 0)
    assert not keeps(lambda a, more=0, b=1, *, c=2: 0)
    assert not keeps(lambda a, b=2, *, c=2: 0)
    assert not keeps(lambda a, b=1, *, renamed=2: 0)
