from dalle2_train import cli


def run(capsys, *arguments, entry=cli.main):
    """The exit status, and what the command printed on standard output and on standard error."""
    capsys.readouterr()
    try:
        entry([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code or 0, *capsys.readouterr()
    return 0, *capsys.readouterr()
