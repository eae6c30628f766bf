"""Chat templates: their options, the system prompt, and where turns stand in what they render."""

import pytest
import torch
from transformers import AutoTokenizer

import probekit as pk
import tiny

PLAIN = """{% for m in messages %}[{{ m.role }}]
{{ m.content }}
[end]
{% endfor %}{% if add_generation_prompt %}[assistant]
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Only the last turn keeps its reasoning, which is laid out anew. Contents are trimmed.
REASONING = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]
{% set parts = (m.content or '').split('</think>') %}
{% if m.role == 'assistant' and loop.last %}<think>
{{ m.reasoning_content or parts[:-1] | join | replace('<think>', '') | trim }}
</think>
{% endif %}{{ parts[-1] | trim }}
{% for call in m.tool_calls or [] %}call {{ call.function.name }}
{% endfor %}[end]
{% endfor %}"""
# The system prompt stands in the last user's turn, without its switch.
MOVING = """{% for m in messages if m.role != 'system' %}[{{ m.role }}]
{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}
{{ messages[0].content | replace('/no_think', '') | trim }}
{% endif %}{% generation %}{{ m.content }}{% endgeneration %}

{% endfor %}"""
PARTS = """{% for m in messages %}[{{ m.role }}]
{% for part in m.content %}{{ part.text }}{% endfor %}

{% endfor %}"""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, ANSWER, AGAIN = turn("user", "A fruit?"), turn("assistant", "Apple"), turn("user", "A tree?")
THOUGHT = turn("assistant", "<think>Tall</think>Oak")
CALL = turn("assistant", None, tool_calls=[{"function": {"name": "look", "arguments": {}}}])
IN_PARTS = turn("user", [{"type": "text", "text": "A fruit"}, {"type": "text", "text": " now"}])


@pytest.fixture(scope="module")
def wrapped():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    net = tiny.module("llama", vocab_size=len(tokenizer), max_position_embeddings=128)

    def wrap(template, **options):
        tokenizer.chat_template = template
        return pk.wrap(net, tokenizer, **options)

    return wrap


def fed(model, prompt):
    return model.tokenizer.decode(model.feed([prompt]).ids[0])


def edited(model, chat, role, occurrence):
    place = {"role": role, "occurrence": occurrence}
    edit = pk.intervention("ablate", site="hook_embed", positions=place)
    with model.intervene(edit), model.capture("blocks.0.hook_resid_pre") as acts:
        model([chat])
    zero = acts["blocks.0.hook_resid_pre"][0].abs().sum(-1) == 0
    return model.tokenizer.decode(model.feed([chat]).ids[0][zero])


@pytest.mark.parametrize(
    ("template", "chat", "role", "occurrence", "expected"),
    [
        (PLAIN, [ASK, THOUGHT, AGAIN], "assistant", 0, "<think>Tall</think>Oak"),
        (REASONING, [ASK, THOUGHT, AGAIN], "assistant", 0, "Oak"),
        (REASONING, [ASK, ANSWER, AGAIN, THOUGHT], "assistant", -1, "Tall\n</think>\nOak"),
        (REASONING, [ASK, ANSWER | {"reasoning_content": "Red"}], "assistant", 0, "Apple"),
        (REASONING, [turn("user", " <b>Oak</b> \n")], "user", 0, "<b>Oak</b>"),
        (REASONING, [ASK, CALL, turn("tool", "Pear"), ANSWER], "assistant", 1, "Apple"),
        (REASONING, [ASK, CALL, turn("tool", "Pear"), ANSWER], "tool", 0, "Pear"),
        (MOVING, [turn("system", "Be brief /no_think"), ASK], "system", 0, "Be brief"),
        (MOVING, [turn("system", "A fruit?"), ASK], "user", 0, "A fruit?"),
        (PARTS, [IN_PARTS], "user", 0, "A fruit now"),
    ],
)
def test_a_role_names_what_is_printed_of_its_turn(
    wrapped, template, chat, role, occurrence, expected
):
    assert edited(wrapped(template), chat, role, occurrence) == expected


def test_a_turn_that_cannot_be_found_is_not_passed_over(wrapped):
    with pytest.raises(pk.InputError, match="content of turn 3"):
        edited(wrapped(REASONING), [ASK, ANSWER, AGAIN, CALL], "assistant", -1)
    with pytest.raises(pk.InputError, match="content of turn 0"):
        edited(wrapped("{{ messages[0].content }} or {{ messages[0].content }}"), [ASK], "user", 0)


@pytest.mark.parametrize("template", [PLAIN, REASONING, MOVING])
@pytest.mark.parametrize("start", ["It is", "It is ", "It is\n", ""])
def test_the_assistants_turn_is_continued_as_transformers_does_it(wrapped, template, start):
    model, chat = wrapped(template), [ASK, turn("assistant", start)]
    own = model.tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True)
    assert fed(model, chat) == own


def test_a_last_tool_call_is_fed_whole(wrapped):
    model, chat = wrapped(REASONING), [ASK, CALL | {"content": "Wait"}]
    assert fed(model, chat) == model.tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (PLAIN, [turn("User", "Hi")], 'role "User".*Did you mean "user"'),
        (PLAIN, [turn("human", "Hi")], 'role "human"'),
        (PLAIN, [ASK, CALL, AGAIN], "leaves out a tool call"),
        (PLAIN, [IN_PARTS], "list of parts"),
        (PARTS, [turn("user", [{"type": "image"}])], "only a part's `text`"),
        (MOVING, [turn("system", "Be brief"), ASK, ANSWER], "leaves out turn 0"),
        ("{{ messages[-1].content.split('</think>')[-1] }}", [THOUGHT], "cannot be continued"),
    ],
)
def test_a_chat_that_the_model_would_not_read_is_refused(wrapped, template, chat, message):
    with pytest.raises(pk.InputError, match=message):
        fed(wrapped(template), chat)


def test_a_role_that_the_template_asks_for_is_taken(wrapped):
    model = wrapped("{% if messages[0].role == 'judge' %}{{ messages[0].content }}{% endif %}")
    assert fed(model, [turn("judge", "Hi")]) == "Hi"


def test_a_template_always_prints_the_same_date(wrapped):
    template = """
{% macro day() %}{{ strftime_now('%d %b %Y') }}{% endmacro %}
{% if strftime_now is defined %}{{ 'On ' + day() }}{% endif %}: {{ messages[0].content }}"""
    assert fed(wrapped(template), [ASK]) == "\nOn 01 Jan 2025: A fruit?"


def test_options_reach_the_template_and_outlast_wrapping_again(wrapped):
    model = pk.wrap(wrapped(PLAIN, chat={"enable_thinking": False}), device="cpu")
    expected = "[user]\nA fruit?\n[end]\n[assistant]\n<think></think>"
    assert fed(model, "A fruit?") == fed(model, [ASK]) == expected


def test_a_recipe_gives_its_template_options(tmp_path):
    template = "{{ messages[0].content }} {{ word | default('sat') }}"
    net = tiny.module("llama")
    net.save_pretrained(tmp_path)
    tiny.tokenizer(chat_template=template).save_pretrained(tmp_path)
    model = {"use": "hf", "name": str(tmp_path), "chat": {"word": "ran"}}
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    result = pk.run({"model": model, "data": ["a dog"], "stages": stages})
    ids = tiny.ids("a dog ran")
    assert result.rows("loss").value.item() == pytest.approx(net(ids, labels=ids).loss.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": {"enable_think": False}}, 'never reads. Did you mean "enable_thinking"'),
        ({"chat": {"enable_thinking": "no"}}, "Write true or false"),
        ({"chat": {"add_generation_prompt": False}}, "cannot set"),
        ({"chat": "false"}, "`chat` is True"),
        ({"bos": "false"}, "`bos` is True"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(wrapped, options, message):
    with pytest.raises(pk.InputError, match=message):
        wrapped(PLAIN, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"revision": "v2"},
        {"max_memory": {"cpu": "1GiB"}},
        {"offload_folder": "weights"},
        {"config": {"dtype": "bfloat16"}},
        {"chat": False, "system": "Be brief"},
    ],
)
def test_a_recipe_refuses_a_models_option_without_effect(tmp_path, options):
    tiny.module().config.save_pretrained(tmp_path)
    recipe = {"model": {"use": "hf", "name": str(tmp_path), **options}, "data": ["a dog"]}
    with pytest.raises(pk.InputError, match=f"`{next(iter(options))}"):
        pk.run(recipe | {"stages": {"read": {"use": "forward", "probes": ["loss"]}}})


def test_a_system_prompt_starts_each_chat_or_is_refused(wrapped):
    model, whole = wrapped(PLAIN, system="Be brief"), [turn("system", "Be brief"), ASK]
    own = model.tokenizer.apply_chat_template(whole, tokenize=False, add_generation_prompt=True)
    assert fed(model, [ASK]) == fed(model, whole) == own
    with pytest.raises(pk.InputError, match="starts with another"):
        fed(model, [turn("system", "Be long"), ASK])
    with pytest.raises(pk.InputError, match="`system`"):
        pk.wrap(torch.nn.Linear(2, 2), system="Be brief")([{"input": torch.ones(2)}])


def test_a_rows_own_tools_are_not_dropped_in_silence(wrapped):
    rows = [{"text": [ASK], "tools": [{"name": "look"}]}]
    with pytest.raises(pk.InputError, match='its own "tools"'):
        wrapped(REASONING)(rows)
    model = wrapped(REASONING, chat={"tools": rows[0]["tools"]})
    assert model.tokenizer.decode(model.feed(rows).ids[0]).startswith('[{"name": "look"}]')
