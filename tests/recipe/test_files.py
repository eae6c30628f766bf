import pytest

import probekit as pk
from probekit.recipe.parsing import parse
from probekit.recipe.recipe import load_recipe

GOOD = """\
version: 1
question: 罕见的上下文?
model: {use: ngram_gpt, rows: 64}
data: {use: text, path: my corpus.txt}
stages:
  fit: {use: train, passes: 3, probes: [gap]}
arms:
  control: {}
  masked:
    interventions:
      - use: mask_low
        threshold: {sweep: [1, 8]}
        after_passes: 1
claims:
  - says: less
    metric: gap
    left: {arm: masked, threshold: 8}
    is: below
    right: {arm: control}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "my corpus.txt").write_text("text")

    def loaded(text, *changes, **options):
        (tmp_path / "mask.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "mask.yaml", changes, **options)

    return loaded


def test_scalars_are_read_as_yaml_1_2_and_labels_stay_text():
    text = "[1e-4, no, 4:12, 007, 2024-05-01, NA, 0, 0.5, true, null]"
    assert parse(text, "") == [0.0001, "no", "4:12", "007", "2024-05-01", "NA", 0, 0.5, True, None]


def test_anchors_and_merges_work():
    assert parse("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}", "")["b"] == {"p": 1, "q": 3}


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n"),
        GOOD.encode("utf-16"),
        f"---\n\n{GOOD.rstrip()}",
    ],
    ids=["bom", "crlf", "utf-16", "marker"],
)
def test_a_recipe_as_editors_save_it_equals_a_clean_one(load, saved):
    recipe = load(saved)
    assert recipe.header.question == "罕见的上下文?"
    assert list(map(vars, recipe.cells)) == list(map(vars, load(GOOD).cells))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "  threshold: {",
            "  treshold: {",
            'mask.yaml:12: mask_low has no option "treshold". Did you mean "threshold"?',
        ),
        (
            "use: mask_low",
            "use: mask_lo",
            'mask.yaml:11: There is no intervention "mask_lo". Did you mean "mask_low"?',
        ),
        ("arms:", "arm:", 'mask.yaml:7: A recipe has no key "arm". Did you mean "arms"?'),
        (
            "use: train",
            "use: trian",
            'mask.yaml:6: There is no stage "trian". Did you mean "train"?',
        ),
        ("passes: 3,", "passes: many,", "mask.yaml:6: train: passes: should be a valid integer"),
        ("after_passes: 1", "use: scale", 'mask.yaml:13: "use" is given twice'),
        ("my corpus", "no corpus", "mask.yaml:4: text: path: there is no file or folder"),
        (
            "metric: gap",
            "metric: gaps",
            'mask.yaml:15: No probe measures "gaps". Did you mean "gap"?',
        ),
        ("threshold: 8}", "threshold: 9}", "mask.yaml:15: No cell of this claim has threshold: 9"),
        ("{arm: control}", "{arm: contrl}", 'Did you mean "control"?'),
        ("is: below", "is: within", "needs a `margin`"),
        ("version: 1", "version: 2", "mask.yaml:1: recipe: version: should be 1"),
        ("  control: {}", "\tcontrol: {}", "mask.yaml:8: This is not valid YAML"),
        (
            "version: 1",
            "version: !!python/object/apply:os.getcwd []",
            "mask.yaml:1: A recipe is plain data",
        ),
        ("version: 1", "plugins: [mine.py]", "--trust-code"),
        ("use: ngram_gpt, rows: 64", "use: python, factory: 'os:getcwd'", "--trust-code"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cure(load, old, new, message):
    with pytest.raises(pk.InputError) as error:
        load(GOOD.replace(old, new))
    assert message in str(error.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "Aliases expand"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        ("#" * 2**20 + "\n", "at most 1 MB"),
        (GOOD.encode("gbk"), "Save it as UTF-8"),
        ("", "not a recipe"),
    ],
    ids=["aliases", "depth", "cycle", "size", "gbk", "empty"],
)
def test_limits_are_refused_with_their_cause(load, text, message):
    with pytest.raises(pk.InputError, match=message):
        load(text)


def test_paths_follow_the_recipe_and_typed_ones_may_follow_the_shell(load, tmp_path, monkeypatch):
    shell = tmp_path / "elsewhere"
    shell.mkdir()
    monkeypatch.chdir(shell)
    for name in ("typed.txt", "my corpus.txt"):
        (shell / name).write_text("text")
    assert load(GOOD).cells[0].data.path == tmp_path / "my corpus.txt"
    assert load(GOOD, ("data.path", "typed.txt")).cells[0].data.path == shell / "typed.txt"
    with pytest.raises(pk.InputError, match="could mean"):
        load(GOOD, ("data.path", "my corpus.txt"))


def test_an_untrusted_plugin_file_is_not_run(load, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(pk.InputError):
        load(f"{GOOD}plugins: [mine.py]")
    assert not (tmp_path / "ran").exists()
    load(f"{GOOD}plugins: [mine.py]", trust_code=True)
    assert (tmp_path / "ran").exists()
