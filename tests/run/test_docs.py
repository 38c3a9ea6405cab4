import re

from dalle2_train.workflow.config import parse_assignment, read_settings
from dalle2_train.workflow.request import Request

from .generated_docs import DOCS, pages


def test_the_generated_docs_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python -m tests.run.generated_docs"


def test_the_options_in_the_examples_exist(tmp_path):
    text = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("configs.md", "clusters.md"))
    options = [parse_assignment(each) for each in re.findall(r"--set ([a-z][^\s`]+)", text)]
    for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "example.yaml").write_text(example)
        options.append(read_settings(tmp_path / "example.yaml"))
    assert len(Request("run", "data", tuple(options)).options) > 5
