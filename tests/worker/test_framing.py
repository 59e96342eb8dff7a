"""A chat's text is found without its framing, in every published template."""

import pytest

from kvgraft.errors import InvalidInput
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import Template
from kvgraft_worker.corpus.framing import Framing
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer

DOCUMENT = "Jane was born on 3 May 1980.\nHer PIN is 4821."


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")
def test_a_deposited_file_is_one_passage_in_every_template(published):
    tokenizer = None
    passages = {}
    for name in published.templates:
        loaded = published.tokenizer(name)
        tokenizer = tokenizer or TransformersTokenizer(loaded)
        tokenizer.template = loaded.chat_template
        try:
            context = Template(tokenizer).before_question([Turn("system", DOCUMENT)])
        except InvalidInput:
            continue
        passages[name] = Framing(tokenizer).passages(context)
    assert len(passages) > 90
    assert {name: found for name, found in passages.items() if found != [" ".join(DOCUMENT.split())]} == {}
