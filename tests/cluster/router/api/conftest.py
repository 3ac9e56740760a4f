import pytest

from tests.support.families import END_ID, write_family


@pytest.fixture(scope="session")
def reasoning_checkpoint(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "deepseek_v4")


@pytest.fixture
def model(reasoning_checkpoint, backend):
    """A model that reasons and calls tools. `say` scripts its output, and `prompt` is the last that it got."""
    backend.model, tokenizer = reasoning_checkpoint

    class Model:
        def say(self, text, *then, step=1):
            tokens = tokenizer.encode(text).ids
            backend.script = [
                *(tokens[at : at + step] for at in range(0, len(tokens), step)),
                *then,
                [END_ID],
            ]

        @property
        def prompt(self):
            return tokenizer.decode(backend.opened[-1].prompt, skip_special_tokens=False)

    Model().say("Fine.")
    return Model()
