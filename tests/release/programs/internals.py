"""All that the tests of releases take from behind the public interface. Edit it when these move."""


def judge_of(kernel):
    """Only tuning shows a judge, and tuning every kernel would take minutes."""
    return kernel.judge.digest


def typer_app():
    from veritune.tuner.cli.app import app

    return app
