"""Seeded random sequences of choices in a report with two viewers.

What each viewer should show is worked out here, from `outputs.jsonl`, `run.json` and the manual's rules.
"""

import json
import random

import pytest
import torch

import probekit as pk
import tiny

pytestmark = pytest.mark.slow

AXES = ["arm", "factor", "gain", "seed", "stage"]
FILTERS = ["category", "Show", "Find", "At least", "At most"]
STEPS = 15

SEEN = """() => [...document.querySelectorAll(".outputs")].map((root) => {
  const all = (selector, within = root) => [...within.querySelectorAll(selector)];
  const text = (selector, within = root) => within.querySelector(selector)?.textContent ?? null;
  const controls = all("select, input");
  const headings = all(".ov-head > *").slice(1).map((heading) => heading.textContent);
  const column = (box) => all(".ov-cell", box.closest(".ov-row")).indexOf(box.parentElement);
  return {
    controls: Object.fromEntries(controls.map((c) => [c.ariaLabel, c.selectedOptions?.[0].label ?? c.value])),
    options: Object.fromEntries(controls.filter((c) => c.offsetParent)
      .map((c) => [c.ariaLabel, c.options ? [...c.options].map((option) => option.label) : null])),
    count: text(".ov-count"),
    listed: all(".ov-input").map((input) => input.textContent),
    current: text('.ov-specimen[aria-current="true"] .ov-input'),
    input: text(".ov-about dd"),
    failed: all(".ov-gap").length,
    panel: text(".ov-detail p:last-child"),
    boxes: all(".ov-output").map((box) => ({
      setting: box.dataset.setting,
      text: text(".ov-text", box),
      compared: text(".ov-compared .ov-text", box.parentElement),
      row: all(".ov-row").indexOf(box.closest(".ov-row")),
      label: text(".ov-label > bdi", box.closest(".ov-row")),
      heading: box.closest(".ov-wide") ? null : headings[column(box)],
    })),
  };
})"""


def raises(x, context):
    raise ValueError("broken")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def silences(x, context):
        return x + 100 * (torch.arange(x.shape[-1]) == tiny.tokenizer().eos_token_id)

    def scale(layer, values, name):
        factor = {"sweep": values, "as": name}
        return {
            "use": "scale",
            "id": name,
            "site": f"blocks.{layer}.hook_mlp_out",
            "factor": factor,
        }

    rows = zip(tiny.TEXTS, ("pets", "other", "pets"), strict=True)
    write = {"use": "generate", "temperature": 1, "keep": "category", "probes": ["decode_measures"]}
    recipe = {
        "model": tiny.model(),
        "data": [{"text": text, "category": category} for text, category in rows],
        "seeds": [0, 1],
        "stages": {"short": write | {"max_new_tokens": 2}, "long": write | {"max_new_tokens": 5}},
        "arms": {
            "scaled": {
                "interventions": [scale(0, [-9, 0, 1, 9], "factor"), scale(1, [1, 9], "gain")]
            },
            "silent": {"interventions": [{"use": silences, "site": "lm_head"}]},
            "broken": {"interventions": [{"use": raises, "site": "lm_head"}]},
        },
        "analyses": [
            {"use": "outputs", "knob": "factor", "native": {"factor": 1, "gain": 1}},
            {"use": "outputs", "knob": "arm", "title": "By arm"},
            {"use": "changed_outputs", "native": {"factor": 1, "gain": 9}, "stage": "long"},
        ],
    }
    with pytest.warns(UserWarning, match="2 of 20 cells failed"):
        return pk.run(recipe, tmp_path_factory.mktemp("walks") / "out").folder


class Stored:
    """The outputs, with each one's value on every axis as a label, or None."""

    def __init__(self, folder):
        def labelled(row):
            return row | {name: None if row.get(name) is None else str(row[name]) for name in AXES}

        lines = (folder / "outputs.jsonl").read_text().splitlines()
        self.outputs = [labelled(json.loads(line)) for line in lines]
        self.failed = [
            labelled({"arm": "broken", "seed": seed, "stage": stage})
            for seed in (0, 1)
            for stage in ("short", "long")
        ]
        self.inputs = list(dict.fromkeys(output["input"] for output in self.outputs))

    def baseline(self, output, controls):
        values = dict(pair.split() for pair in controls["Baseline"].split(", "))
        if values.get("arm") == "broken":
            return None
        rest = [name for name in ("factor", "gain", "seed", "stage", "input") if name not in values]
        fits = [
            other
            for other in [
                *self.outputs,
                *(cell | {"input": output["input"]} for cell in self.failed),
            ]
            if values.items() <= other.items()
            and all(
                None in (other[name], output[name]) or other[name] == output[name] for name in rest
            )
        ]
        fits = [other for other in fits if other["arm"] == output["arm"]] or fits
        return fits[0] if len(fits) == 1 and "output" in fits[0] else None

    def in_view(self, row, controls):
        return all(
            controls[name] == "all"
            or row[name] in (None, controls[name], controls.get(second(name)))
            for name in AXES
        )

    def passes(self, output, controls):
        ids, baseline = output["output_ids"], self.baseline(output, controls)
        grams = list(zip(ids, ids[1:], ids[2:], strict=False))
        kinds = {
            "all": True,
            "changed": baseline is not None and baseline["output_ids"] != ids,
            "empty": not ids,
            "loop": bool(grams) and len(set(grams)) <= 0.75 * len(grams),
            "unfinished": not output["eos"],
        }
        least, most = float(controls["At least"] or "-inf"), float(controls["At most"] or "inf")
        texts = (output[name].lower() for name in ("input", "output", "example"))
        return (
            self.in_view(output, controls)
            and controls["category"] in ("all", output["category"])
            and kinds[controls["Show"]]
            and least <= output[controls["Measure"]] <= most
            and any(controls["Find"] in text for text in texts)
        )

    def matches(self, controls):
        """By input, in the order of the list."""
        passed = [output for output in self.outputs if self.passes(output, controls)]
        groups = {text: [o for o in passed if o["input"] == text] for text in self.inputs}
        sign = {"as in the data": 0, "highest first": -1, "lowest first": 1}[controls["Sort"]]

        def rank(text):
            return sign * sum(o[controls["Measure"]] for o in groups[text]) / len(groups[text])

        return {text: groups[text] for text in sorted(filter(groups.get, groups), key=rank)}


def second(axis):
    return f"Second value of {axis}"


def setting(output):
    return f"{output['cell']}/{output['stage']}"


def after(controls, name, value):
    """A control changes itself. An axis that is given a place also leaves the other, and is let go."""
    controls = controls | {name: value}
    if name in ("Read down", "Side by side") and value != "nothing":
        other = "Side by side" if name == "Read down" else "Read down"
        if controls[other] == value:
            controls[other] = "nothing"
        if controls.get(second(value), "no other") in ("no other", controls[value]):
            controls[value] = "all"
    released = [second(axis) for axis in AXES if controls[axis] == "all"]
    return controls | {name: "no other" for name in released if name in controls}


def check(stored, seen):
    """That a viewer shows what its controls say."""
    controls = seen["controls"]
    matches = stored.matches(controls)
    assert seen["listed"] == list(matches)
    assert seen["current"] == (seen["input"] if seen["input"] in matches else None)
    total = sum(map(len, matches.values()))
    assert seen["count"] == f"{len(matches)} of 3 examples, {total} of 108 outputs"

    own = {setting(o): o for o in stored.outputs if o["input"] == seen["input"]}
    boxes = {box["setting"]: box for box in seen["boxes"]}
    down, across = controls["Read down"], controls["Side by side"]
    for name, box in boxes.items():
        assert box["text"] == own[name]["output"]
        assert box["label"] == ("" if down == "nothing" else own[name][down] or "none")
        assert box["heading"] == (own[name].get(across) and f"{across} {own[name][across]}")
    wanted = {setting(output) for output in matches.get(seen["input"], ())}
    assert wanted <= boxes.keys()
    for name in set(wanted):
        if baseline := stored.baseline(own[name], controls):
            assert setting(baseline) in boxes or boxes[name]["compared"] == baseline["output"]
            if boxes.get(setting(baseline), {}).get("row") == boxes[name]["row"]:
                wanted.add(setting(baseline))
    assert wanted == boxes.keys()

    unfiltered = controls["Show"] == "all" and not any(controls[name] for name in FILTERS[2:])
    if unfiltered and controls["category"] in ("all", next(iter(own.values()))["category"]):
        assert seen["failed"] == sum(stored.in_view(cell, controls) for cell in stored.failed)


def act(tab, chance, stored, root, seen):
    """Makes one choice. Returns the controls and the example that should follow from it."""
    controls, current = seen["controls"], seen["input"]
    kind = chance.choices(["control", "undo", "example", "output"], [7, 2, 1, 2])[0]
    if kind == "example" and seen["listed"]:
        index = chance.randrange(len(seen["listed"]))
        tab.click(f"{root} .ov-specimen:nth-child({index + 1})")
        return controls, seen["listed"][index]
    if kind == "output" and seen["boxes"]:
        tab.click(f'{root} [data-setting="{chance.choice(seen["boxes"])["setting"]}"]')
        return controls, current

    name = chance.choice([*seen["options"], "Read down", "Side by side", "Show"])
    typed = ["at", "dog", "the", "zebra"] if name == "Find" else ["0", "1", "2"]
    value = chance.choice(seen["options"][name] or typed)
    # Filters pile up, and an empty viewer would test little.
    narrowing = [name for name in FILTERS if controls[name] not in ("", "all")]
    if narrowing and (kind == "undo" or not seen["listed"]):
        name = chance.choice(narrowing)
        value = "all" if seen["options"][name] else ""
    selector = f'{root} [aria-label="{name}"]'
    if seen["options"][name]:
        tab.select(selector, value)
    elif value != controls[name]:
        tab.click(selector)
        tab.press("Control+a")
        tab.type(value) if value else tab.press("Backspace")
    if value == controls[name]:
        return controls, current
    controls = after(controls, name, value)
    # A filter is applied at each letter, and moves on only from an example that it rules out.
    if name in FILTERS:
        typing = name == "Find" and value
        for so_far in [value[: n + 1] for n in range(len(value))] if typing else [value]:
            matches = stored.matches(controls | {name: so_far})
            if matches and current not in matches:
                current = next(iter(matches))
    return controls, current


@pytest.mark.parametrize("seed", [0, 1])
def test_random_choices_keep_the_rule_the_address_reloading_and_back(folder, visit, seed, request):
    stored, chance = Stored(folder), random.Random(request.node.name)
    assert {not output["output_ids"] for output in stored.outputs} == {True, False}
    roots = ['.outputs[aria-label="The outputs"]', '.outputs[aria-label="By arm"]']
    with visit(folder / "report.html") as tab:
        before = tab.evaluate(SEEN)
        for seen in before:
            check(stored, seen)
        for _ in range(STEPS):
            which, address = chance.randrange(2), tab.address()
            controls, current = act(tab, chance, stored, roots[which], before[which])
            now = tab.evaluate(SEEN)
            assert (now[which]["controls"], now[which]["input"]) == (controls, current)
            assert now[1 - which] == before[1 - which]
            check(stored, now[which])
            assert (tab.address() == address) == (now == before)
            if now != before:
                tab.back()
                assert (tab.address(), tab.evaluate(SEEN)) == (address, before)
                tab.forward()
                assert tab.evaluate(SEEN) == now
                tab.reload()
                assert tab.evaluate(SEEN) == now
            before = now
        tab.open(tab.address())
        assert tab.evaluate(SEEN) == before


def test_the_link_of_a_count_shows_just_its_stage_and_leaves_the_other_viewer(folder, visit):
    stored = Stored(folder)
    with visit(folder / "report.html") as tab:
        tab.select('.outputs[aria-label="By arm"] [aria-label=Show]', "empty")
        other = tab.evaluate(SEEN)[1]
        tab.click("#verdicts a[href^='#v1']")
        first, second = tab.evaluate(SEEN)
        check(stored, first)
        changed = sum(map(len, stored.matches(first["controls"]).values()))
        assert tab.texts("#verdicts strong") == [f"{changed} of 48"]
        assert changed and second == other
