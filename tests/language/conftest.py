import functools

import pytest
import small_decoders

import exact8
from exact8.generation.sampling import Sampler


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Gives one of the small decoders, which tests share."""

    @functools.cache
    def loaded(name, threads=2):
        return exact8.LanguageModel(small_decoders.write(tmp_path_factory.mktemp(name), name), threads)

    return loaded


@pytest.fixture
def model(load):
    return load("genai-int4")


@pytest.fixture
def folder(tmp_path):
    """One that a test may change."""
    return small_decoders.write(tmp_path / "model", "genai-int4")


@pytest.fixture
def says(monkeypatch):
    """Dictates the next answers, as tokens. An exception among them is raised."""

    def dictate(*answers):
        script = iter([token for answer in answers for token in (*answer, small_decoders.END)])

        def choose(self, logits, position):
            if isinstance(token := next(script), BaseException):
                raise token
            return token

        monkeypatch.setattr(Sampler, "choose", choose)

    return dictate
