import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch

import probekit as pk
import small
import tiny
from probekit.components.registry import installed
from probekit.recipe import parsing

TINY = """{use: hf, name: gpt2, pretrained: false, tokenizer: ./words,
  config: {n_layer: 1, n_embd: 8, n_head: 1, n_positions: 8}}"""


def test_help_imports_no_heavy_library():
    code = "import sys; from probekit.cli import main; main(['--help'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    said = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert "Usage" in said
    assert not {"torch", "numpy", "pandas", "pydantic"} & set(said.split())


def test_check_counts_the_shared_steps_and_runs_nothing(probekit, tmp_path, events):
    said = probekit("check", small.write_recipe(tmp_path), "--trust-code").output
    assert "8 cells: control (2), jitter (4), wipe (2)" in said
    assert (
        f"{2 * (12 + 8 + 8 + 6)} training steps, where the cells alone would take {8 * 12}" in said
    )
    assert events() == []


def test_check_says_what_a_model_cannot_share(probekit, tmp_path):
    arms = """arms={a: {interventions: [{use: jitter, site: mlp, during: read}]},
        b: {interventions: [{use: wipe, during: read}]}}"""
    changes = ["--set", arms, "--set", "stages.read.probes=[loss]"]
    said = probekit("check", small.write_recipe(tmp_path), "--trust-code", *changes).output
    assert "Cells with wipe run alone" in said
    assert "every cell runs through all of them" in said
    assert "every position is unembedded" in said


def test_the_exit_status_tells_a_refuted_claim_from_a_failed_cell_and_from_bad_input(
    probekit, tmp_path
):
    run = "run", small.write_recipe(tmp_path), "--trust-code", "--workers", 1, "--set"
    refuted = probekit(
        *run,
        "claims=[{says: No loss, metric: held_out, left: {arm: control, stage: read}, is: below, right: 0}]",
    )
    assert (refuted.exit_code, "refuted" in refuted.output) == (0, True)
    failed = probekit(*run, "arms.jitter.interventions.jitter.size=1e39")
    assert (failed.exit_code, "The loss is nan at step 5" in failed.output) == (1, True)
    bad = probekit(*run, "stages.fit.pases=1")
    assert bad.exit_code == 2
    assert (
        bad.output
        == 'Error: set stages.fit.pases: train has no option "pases". Did you mean "passes"?\n'
    )
    assert len(list((tmp_path / "runs").iterdir())) == 2  # two runs never write over each other


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model={use: hf, name: ./no/such/model}", "no/such/model"),
        (
            "data=[one two three four five six seven eight nine]",
            "has 9 tokens, and the model reads at most 8",
        ),
        ("data={use: text, path: empty.txt}", "empty"),
        ("data={use: text, path: short.txt}", "tokens"),
        ("stages.read.split=tset", 'no split "tset"'),
        (
            "interventions=[{use: scale, factor: 0, site: blocks.0.hook_mlp_ot}]",
            'Did you mean "blocks.0.hook_mlp_out"',
        ),
        (f"model.device=cuda:{torch.cuda.device_count()}", "CUDA devices here"),
        ("seeds", "KEY=VALUE"),
    ],
)
def test_bad_input_gets_one_plain_message_before_any_work(probekit, change, message):
    tiny.tokenizer().save_pretrained("words")
    Path("empty.txt").write_text("")
    Path("short.txt").write_text("Too short.")
    Path("r.yaml").write_text(
        f"model: {TINY}\ndata: [Hi there]\nstages: {{read: {{use: forward, probes: [loss]}}}}"
    )
    ended = probekit("run", "r.yaml", "--set", change)
    assert ended.exit_code == 2
    assert message in ended.output
    assert len(ended.output.splitlines()) == 1
    assert not Path("runs").exists()


@pytest.mark.slow
def test_without_a_network_a_model_that_is_not_here_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    words = [sys.executable, "-m", "probekit", "sites", "distilbert/distilgpt2"]
    ended = subprocess.run(words, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "the network" in ended.stderr and "Traceback" not in ended.stderr


def test_sites_lists_a_recipes_model_with_shapes(probekit, tmp_path):
    lines = probekit("sites", small.write_recipe(tmp_path), "--trust-code").output.splitlines()
    assert dict(line.split(None, 1) for line in lines)["mlp.0"] == "[1, 6, 32]"


def test_a_new_recipe_is_never_written_over(probekit):
    assert probekit("new", "recipe", "mine").exit_code == 0
    assert probekit("new", "recipe", "mine").exit_code == 2


@pytest.mark.slow
def test_a_new_recipe_runs(probekit):
    probekit("new", "recipe", "mine")
    assert probekit("run", "mine.yaml").exit_code == 0
    assert pk.load("runs/mine").claims["n"].tolist() == [8]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a package down as pip would."""

    def laid(package, name, source):
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            f"[probekit.interventions]\n{name} = {package}:Plugin\n"
        )
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        installed.cache_clear()

    yield laid
    installed.cache_clear()


WORKING = "import probekit as pk\nclass Plugin(pk.Edit):\n    'Mine.'\n    amount: int = 1\n"


def test_a_broken_plugin_is_reported_with_its_package_and_spoils_nothing_else(install, probekit):
    install("cracked", "crack", "import a_missing_library")
    with pytest.raises(pk.InputError, match=r"package cracked is broken.*a_missing_library"):
        pk.intervention("crack")
    listing = probekit("plugins")
    assert (
        listing.exit_code == 0
        and "cracked is broken" in listing.output
        and "mask_low" in listing.output
    )
    assert probekit("schema").exit_code == 0
    assert pk.intervention("scale", site="a", factor=2).factor == 2


def test_two_plugins_of_one_name_are_told_apart_by_package(install):
    install("first_namesake", "namesake", WORKING)
    install("second_namesake", "namesake", WORKING.replace("= 1", "= 2"))
    with pytest.raises(pk.InputError, match="first_namesake and second_namesake"):
        pk.intervention("namesake", site="a")
    assert pk.intervention("second_namesake:namesake", site="a").amount == 2


def test_the_schema_takes_every_shipped_recipe_and_knows_installed_plugins(install, probekit):
    install("stranger", "strange", WORKING)
    schema = json.loads(probekit("schema").output)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in parsing.shipped().values():
        validator.validate(parsing.read(path))

    def takes(**options):
        return validator.is_valid(
            {"stages": {}, "interventions": [{"use": "strange", "site": "a", **options}]}
        )

    assert (
        takes(amount=3)
        and takes(amount={"sweep": [1, 2]})
        and takes(amount="$n")
        and takes(heads=1)
    )
    assert not takes(amuont=3) and not takes(amount="three")
    assert not validator.is_valid({"stages": {"fit": {"use": "train", "pases": 1}}})


@pytest.mark.parametrize("name", ["circuits", "features", "basics", "lab", "scale"])
def test_a_new_plugin_hides_nothing_that_is_installed(probekit, name):
    refused = probekit("new", "plugin", name)
    assert refused.exit_code == 2 and "is taken" in refused.output
