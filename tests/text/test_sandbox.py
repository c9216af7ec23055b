"""Templates render as in transformers, and stay in their sandbox."""

from types import MappingProxyType

import numpy as np
import pytest

from plait import RequestError
from plait.text.history import checked_messages, fitted
from plait.text.template import Template
from tests.support.checkpoints import byte_tokenizer
from tests.support.dialects import SAMPLES, TOOLS
from tests.text.chats import HELLO, tokenizer_of
from tests.text.test_chat import LOOP

BEGUN = [*HELLO, {"role": "assistant", "content": " Zü <b> "}]
EACH = "{% for message in messages %}"


@pytest.mark.parametrize("family", SAMPLES)
def test_each_family(family):
    template, apply = Template(tokenizer_of(family), None), SAMPLES[family].tokenizer().apply_chat_template
    for messages, options in (
        (HELLO, {}),
        (
            fitted(checked_messages(LOOP), template.takes, None, None),
            {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False},
        ),
        (BEGUN, {"continue_final_message": True}),
    ):
        assert template.render(messages, **options) == apply(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    "text",
    [
        "  {% if true %}\n a\n  {% endif %}\n{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unknown }}\n",
        "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ continue_final_message is defined }}",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}{{ messages | tojson(true) }}",
        "{{ messages | tojson(separators=(',', ':'), ensure_ascii=true) }}",
        EACH + "{% if loop.first %}{% continue %}{% endif %}{{ message.role }}{% break %}{% endfor %}",
        "{% set a = 1 %}{%- generation -%} {% set a = 2 %}{{ a }} {% endgeneration %}{{ a }}",
        "{% set n = namespace({'a': 1}, self=2) %}" + EACH + "{% set n.a = n.a + n.self %}{% endfor %}{{ n.a }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') | length }}",
        "{{ given.a + 1 }} {{ 'on' if flag else 'off' }}",
    ],
)
def test_what_a_template_may_use(byte_level, text):
    variables = {"given": MappingProxyType({"a": np.int64(2)}), "flag": np.False_, "eos_token": "mine"}
    expected = byte_tokenizer().apply_chat_template(BEGUN, chat_template=text, tokenize=False, **variables)
    assert Template(byte_level, text).render(BEGUN, **variables) == expected


@pytest.mark.parametrize("content", ["message.content", "message.content | trim"])
def test_a_final_message_is_continued_as_the_template_writes_it(byte_level, content):
    text, options = EACH + "[{{ " + content + " }}]{% endfor %}", {"continue_final_message": True}
    expected = byte_tokenizer().apply_chat_template(BEGUN, chat_template=text, tokenize=False, **options)
    assert Template(byte_level, text).render(BEGUN, **options) == expected
    assert BEGUN[-1]["content"] == " Zü <b> "
    with pytest.raises(RequestError, match="drops or changes the final message"):
        Template(byte_level, "{{ messages[0].content }}").render(BEGUN, **options)


def test_named_templates(load):
    named = [{"name": name, "template": "{{ '" + name + "' }}"} for name in ("tool_use", "default")]
    (published := byte_tokenizer()).chat_template = None
    template = Template(load(published, chat_template=named), None)
    assert (template.render(HELLO), template.render(HELLO, TOOLS)) == ("default", "tool_use")
    with pytest.raises(RequestError, match="none of tool_use is the default"):
        Template(load(published, chat_template=named[:1]), None).render(HELLO)


@pytest.mark.parametrize(
    "code", ["messages.append(1)", "dict.clear(messages[0])", "''.__class__.__mro__", "namespace(_a=1)", "path.touch()"]
)
def test_a_template_changes_nothing(byte_level, tmp_path, code):
    with pytest.raises(RequestError, match="refused these messages"):
        Template(byte_level, "{{ " + code + " }}").render(HELLO, path=tmp_path / "file")
