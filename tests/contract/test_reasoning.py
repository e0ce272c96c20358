"""One rank waits for reasoning to end while the other has long had its answers."""

import pytest

from hfplugins import Plugin

from .harness.case import Case
from .harness.launch import Job
from .test_guard import with_plugin

# A batch for each rank. The random model never closes the reasoning, which goes on to its last position.
PROMPTS = [{"text": text} for text in ("a", "bb", "cc", "ddd", *(letter * 220 + "<think>" for letter in "efgh"))]


class Asking(Plugin):
    def after_training(self, host):
        self.answers = host.answerer.answers(PROMPTS, 3)


def answered(case, folder):
    with_plugin(case.but(steps=1), folder, plugin := Asking()).train()
    return plugin.answers


@pytest.mark.parametrize("job", [Job(answered, Case(backend=b, family="gpt2")) for b in ("zero3", "fsdp2")], ids=str)
def test_sharded_ranks_give_the_answers_of_one_though_only_one_waits_for_reasoning(job, launched, tmp_path):
    expected = answered(job.case.baseline, tmp_path)
    assert [answer is None for answer in expected] == [False] * 4 + [True] * 4
    assert list(launched(job)) == [expected, expected]
