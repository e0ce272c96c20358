"""`PPOConfig` from a command line, as TRL 0.11's `ppo.py` builds it."""

import pytest
from transformers import HfArgumentParser

from hfplugins.ppo import PPOConfig


@pytest.mark.parametrize("name", ["project_kwargs", "tracker_kwargs", "accelerator_kwargs", "generation_kwargs"])
def test_a_mapping_is_read_from_json(name):
    (config,) = HfArgumentParser(PPOConfig).parse_args_into_dataclasses([f"--{name}", '{"a": {"b": 1}}'])
    assert (getattr(config, name), type(getattr(config, name))) == ({"a": {"b": 1}}, dict)


@pytest.mark.parametrize("text", ["[1]", "{a: 1}"])
def test_other_text_is_refused_by_its_flag(text, capsys):
    with pytest.raises(SystemExit):
        HfArgumentParser(PPOConfig).parse_args_into_dataclasses(["--project_kwargs", text])
    assert "--project_kwargs" in capsys.readouterr().err
