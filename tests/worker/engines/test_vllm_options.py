import pytest

import kvgraft
from kvgraft_worker.engines.vllm.options import ConnectorOptions


def test_options_as_people_write_them():
    assert ConnectorOptions.parse({"preload": "doc", "deadline": "1.5s"}) == ConnectorOptions(
        preload=("doc",), deadline=1.5
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"exat": True}, "no option 'exat'"),
        ({"exact": "false"}, "true or false"),
        ({"conversations": "yes"}, "true or false"),
        ({"exact": True, "conversations": True}, "exclude each other"),
        ({"deadline": 0}, "above zero"),
        ({"deadline": "soon"}, "a time such as"),
        ({"preload": [3]}, "list of references"),
        ({"step": 0}, "step"),
    ],
)
def test_a_bad_option_is_refused_by_name(given, words):
    with pytest.raises(kvgraft.InvalidInput, match=words):
        ConnectorOptions.parse(given)
