"""Pictures and sound, through the models' own processors."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import probekit as pk

WHISPER = "openai/whisper-tiny"


@pytest.fixture
def vit(tmp_path):
    """A saved model, and a table of pictures beside it."""
    torch.manual_seed(0)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 8}
    config = transformers.ViTConfig(
        image_size=16, intermediate_size=32, initializer_range=0.2, **shape
    )
    net = transformers.ViTForImageClassification(config).eval()
    net.save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path / "vit")
    random = np.random.default_rng(0)
    pictures = [
        Image.fromarray(random.integers(256, size=(30, 20, 3), dtype=np.uint8)) for _ in "ab"
    ]
    for name, picture in zip("ab", pictures, strict=True):
        picture.save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text(
        "file,other,answer,distractor\na.png,b.png,0,1\nb.png,a.png,0,1\n"
    )
    data = {"use": "table", "path": str(tmp_path / "t.csv"), "image": "file"}
    recipe = {"model": {"use": "hf", "name": str(tmp_path / "vit")}, "analyses": []}
    recipe |= {"data": data | {"derive": {"other": {"image": "other"}}}}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    return recipe, net, processor(pictures, return_tensors="pt")["pixel_values"]


def blocks_of(net):
    return next(each for each in net.modules() if isinstance(each, torch.nn.ModuleList))


@pytest.mark.filterwarnings("ignore:Cells ran one at a time")
def test_patches_of_a_picture_are_positions(vit):
    recipe, net, pixels = vit
    patch = {"use": "patch", "source": "other", "site": "blocks.1.hook_resid_pre"}
    result = pk.run(recipe | {"interventions": [patch | {"positions": {"sweep": [2, "3:"]}}]})
    for written, at in ((2, [2]), ("3:", [3, 4])):

        def swap(_, args, at=at):
            x = args[0].clone()
            x[:, at] = x.flip(0)[:, at]
            return (x, *args[1:])

        with blocks_of(net)[1].register_forward_pre_hook(swap):
            logits = net(pixels).logits
        found = result.rows("logit_diff", positions=written)["value"].tolist()
        assert found == pytest.approx((logits[:, 0] - logits[:, 1]).tolist(), abs=1e-5)


def test_pictures_from_python_are_pooled_by_position(vit, tmp_path):
    model, site = pk.wrap(tmp_path / "vit"), "blocks.0.hook_resid_post"
    pictures = [Image.open(tmp_path / f"{name}.png") for name in "ab"]
    own = vit[1](vit[2], output_hidden_states=True)
    torch.testing.assert_close(model.logits(pictures), own.logits)
    pooled = model.activations(pictures, site, positions="1:", pool="mean")[site]
    torch.testing.assert_close(pooled, own.hidden_states[1][:, 1:].mean(1))


def test_a_picture_that_changes_is_measured_again_and_a_broken_one_is_named(vit, tmp_path):
    def reused():
        return pk.run(vit[0], tmp_path / "out").run["cells"][0]["reused"]

    assert [reused(), reused()] == [False, True]
    Image.new("L", (9, 9)).save(tmp_path / "b.png")
    assert not reused()
    (tmp_path / "a.png").write_text("no picture")
    with pytest.raises(pk.InputError, match=r'line 3, "other": .*a.png is not a readable image'):
        reused()


def test_the_positions_after_a_sound_are_those_that_the_decoder_is_fed():
    sizes = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 5, "vocab_size": 20}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    net = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, **tokens)
    )
    net.generation_config.forced_decoder_ids = [[1, 7], [2, 8]]
    model, sounds = pk.wrap(net.eval()), [{"input": torch.ones(4, 10)}]
    expected = net(torch.ones(1, 4, 10), decoder_input_ids=torch.tensor([[3, 7, 8]])).logits
    torch.testing.assert_close(model.logits(sounds), expected)
    assert model.find_positions(sounds, -1) == [[2]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Cells ran one at a time")
def test_whisper_scores_and_decodes_with_frames_as_positions(tmp_path):
    time = np.arange(16000) / 16000
    sound = (0.3 * np.sin(2 * np.pi * 220 * time * (1 + time))).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", np.stack([sound, sound], 1), 16000, "FLOAT")
    (tmp_path / "t.csv").write_text("clip,said\na.wav, Hello there.\n")
    silence = {"use": "ablate", "site": "encoder_blocks.1.hook_resid_pre", "positions": ":40"}
    result = pk.run(
        {
            "model": {"use": "hf", "name": WHISPER, "language": "en"},
            "data": {"use": "table", "path": str(tmp_path / "t.csv"), "audio": "clip"},
            "stages": {
                "read": {"use": "forward", "probes": [{"use": "loss", "target": "said"}]},
                "write": {"use": "generate", "max_new_tokens": 2, "stop_at_eos": False},
            },
            "arms": {"plain": {}, "silenced": {"interventions": [silence]}},
        },
        tmp_path / "out",
    )
    net = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(
        WHISPER, language="en", task="transcribe"
    )
    features = processor(sound, sampling_rate=16000, return_tensors="pt")["input_features"]
    ids = torch.tensor([processor.tokenizer.encode(" Hello there.")])

    def zeroed(_, args):
        return (args[0] * (torch.arange(1500) >= 40)[:, None], *args[1:])

    for arm in ("plain", "silenced"):
        with torch.no_grad():
            scores = net(features, decoder_input_ids=ids).logits[0].log_softmax(1)
        expected = scores[3:-1].gather(1, ids[0, 4:, None]).sum().item()
        assert result.rows("log_prob", arm=arm)["value"].item() == pytest.approx(expected, abs=2e-3)
        [made] = result.outputs.query("arm == @arm").itertuples()
        own = net.generate(features, language="en", max_new_tokens=2)[0, 0].item()
        assert (made.input, made.output_ids[0]) == ("a.wav", own)
        net.model.encoder.layers[1].register_forward_pre_hook(zeroed)
