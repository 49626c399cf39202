"""The manual's pages, and the commands and snippets in them."""

import re
import shlex

import pytest

from tests.training.runs import ROOT

FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {page.name: page.read_text() for page in FILES}
MANUAL = "\n".join(PAGES.values())
TRAINERS = ("train.py", "recognition.train", "scripts/slurm.sbatch")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def commands_in(text):
    """The words of each command in its code blocks."""
    for block in blocks(text, "sh"):
        # $DETECTOR is empty unless the reader works offline.
        block = block.replace("\\\n", "").replace("$DETECTOR", "")
        for line in re.split(r"\n|&&| \| ", block):
            if words := shlex.split(line, comments=True):
                yield words


def arguments_after(programs, words):
    """None if the command runs none of these programs."""
    for at, word in enumerate(words):
        # "recognition" also names an image, a secret and the like.
        is_program = word != "recognition" or at == 0 or re.match(r"-m$|[A-Z_]+=", words[at - 1])
        if word in programs and is_program and (word != "recognition" or words[0] != "docker"):
            return words[at + 1 :]
    return None


def arguments_of(*programs):
    """A test case for each command that runs one of these."""
    cases = [
        pytest.param(arguments, id=f"{page}: {' '.join(arguments[:3])}")
        for page, text in PAGES.items()
        for words in commands_in(text)
        if (arguments := arguments_after(programs, words)) is not None
    ]
    assert cases, programs  # pytest would only skip.
    return cases


def section(page, heading):
    """Its text, up to the next heading of the second level."""
    return PAGES[page].split(f"\n## {heading}\n")[1].split("\n## ")[0]
