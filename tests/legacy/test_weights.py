import json

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

from dalle2_train import import_checkpoint
from dalle2_train.legacy.configs.models import DecoderSection, PriorSection
from diffusion_core import CheckpointError, ConfigError

from .checkpoints import config, matches, output, save, trainer_save, weights

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:A prior of 1.1.0")
each_kind = pytest.mark.parametrize("kind", ["prior", "decoder"])
each_version = pytest.mark.parametrize("version", ["1.15.6", "1.1.0"])


def assert_agrees(ours, theirs):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def check_reference(model, file):
    stored = load_file(file.with_suffix(".safetensors"))
    if file.stem == "prior":
        inputs = {name: stored[name] for name in ("text_embed", "text_encodings")}
        for name in stored.keys() & {"out", "out_text_dropped"}:
            ours = model.net(stored["x"], stored["time"], **inputs, text_cond_drop_prob=float(name != "out"))
            assert_agrees(ours, stored[name])
        return
    for number, unet in enumerate(model.unets, 1):
        inputs = {name[6:]: x for name, x in stored.items() if name.startswith(f"unet{number}.")}
        x, time, out, dropped = (inputs.pop(name) for name in ("x", "time", "out", "out_dropped"))
        assert_agrees(unet(x, time, **inputs), out)
        assert_agrees(unet(x, time, **inputs, image_cond_drop_prob=1, text_cond_drop_prob=1), dropped)


@each_version
@pytest.mark.parametrize("name", ["prior", "decoder", "cascade"])
def test_reference_files_give_their_outputs_also_after_saving(reference, tmp_path, version, name):
    file = reference / version / f"{name}.pth"
    model = import_checkpoint(file, file.with_suffix(".json") if name == "prior" else None)
    check_reference(model, file)
    model.save_pretrained(tmp_path)
    check_reference(type(model).from_pretrained(tmp_path), file)


@each_version
def test_the_version_follows_from_the_tensors(reference, tmp_path, version):
    file = reference / version / "cascade.pth"
    with torch.serialization.safe_globals([Version]):
        saved = torch.load(file, weights_only=True)
    check_reference(import_checkpoint(save(tmp_path, saved["model"]), saved["config"]), file)


@each_kind
@pytest.mark.parametrize("form", ["trainer", "tracker", "bare", "module", "module in trainer"])
def test_every_form_gives_the_predecessors_output(tmp_path, kind, form):
    wrapped = {f"module.{name}": x for name, x in weights(kind).items()}
    content = {
        "trainer": trainer_save(kind),
        "tracker": {"version": Version("1.15.6"), "config": config(kind), "model": weights(kind)},
        "bare": weights(kind),
        "module": wrapped,
        "module in trainer": {"model": wrapped},
    }[form]
    file = save(tmp_path, content)
    before, random_state = file.read_bytes(), torch.get_rng_state()
    model = import_checkpoint(file, None if form == "tracker" else config(kind))
    assert matches(model, kind)
    assert not model.training
    assert file.read_bytes() == before
    assert torch.equal(torch.get_rng_state(), random_state)


@each_kind
def test_the_online_weights_can_be_asked_for(tmp_path, kind):
    online = import_checkpoint(save(tmp_path, trainer_save(kind)), config(kind), use_ema=False)
    expected = import_checkpoint(save(tmp_path, weights(kind, "online")), config(kind))
    assert torch.equal(output(online, kind), output(expected, kind))
    assert not matches(online, kind)


@each_kind
def test_nothing_stays_unfilled(tmp_path, kind):
    model = import_checkpoint(save(tmp_path, weights(kind)), config(kind))
    model.save_pretrained(tmp_path / "saved")
    built = type(model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(dict(model.named_buffers()), dict(built.named_buffers()), atol=0, rtol=0)


@each_kind
def test_half_precision_files_arrive_in_fp32(tmp_path, kind):
    halves = {name: x.half() for name, x in weights(kind).items()}
    model = import_checkpoint(save(tmp_path, halves), config(kind))
    expected = import_checkpoint(
        save(tmp_path, {name: x.float() for name, x in halves.items()}), config(kind)
    )
    assert torch.equal(output(model, kind), output(expected, kind))


def test_a_config_is_a_path_a_section_or_an_older_layout(tmp_path):
    file, section = save(tmp_path, weights("decoder")), config("decoder")["decoder"]
    older = {"unets": section["unets"], "decoder": {k: v for k, v in section.items() if k != "unets"}}
    (tmp_path / "config.json").write_text(json.dumps(older | {"train": {}}), encoding="utf-8-sig")
    for source in (
        tmp_path / "config.json",
        str(tmp_path / "config.json"),
        section,
        DecoderSection(**section),
    ):
        assert matches(import_checkpoint(file, source), "decoder")


@pytest.mark.parametrize(
    ("kind", "name"), [("prior", "net.null_image_embed"), ("decoder", "unets.0.null_text_embed")]
)
def test_tensors_that_are_left_out_are_named(tmp_path, kind, name):
    with pytest.warns(UserWarning, match=name):
        import_checkpoint(save(tmp_path, weights(kind)), config(kind))


@each_kind
def test_an_unmoved_ema_and_another_version_warn(tmp_path, kind):
    with pytest.warns(UserWarning, match="never took a step"):
        import_checkpoint(save(tmp_path, trainer_save(kind, ema_step=0)), config(kind))
    with pytest.warns(UserWarning, match=r"says version 1\.12\.0, and is read as 1\.15\.6"):
        import_checkpoint(save(tmp_path, trainer_save(kind) | {"version": "1.12.0"}), config(kind))


def test_a_prior_of_the_old_version_cannot_be_guided(tmp_path):
    state = weights("prior")
    state["net.null_text_embed"] = state.pop("net.null_text_encodings")
    del state["net.null_text_embeds"], state["net.null_image_embed"]
    with pytest.warns(UserWarning, match="cannot be guided"):
        prior = import_checkpoint(save(tmp_path, state), config("prior"))
    assert (prior.config.drop_prob, prior.config.net.cosine_sim_attn) == (0, False)


def with_net(**changes):
    return config("prior", net=config("prior")["prior"]["net"] | changes)


def with_unets(count=1, **changes):
    unet = config("decoder")["decoder"]["unets"][0] | changes
    return config("decoder", unets=[unet] * count, image_sizes=[8, 16][:count])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (with_net(depth=1), r"layers\.1\.0\.null_kv is \(2, 8\) in the file and absent"),
        (with_net(depth=3), r"layers\.2\.attention\.null_kv is absent in the file"),
        (with_net(ff_mult=2), r"layers\.0\.1\.1\.weight is \(128, 16\) in the file and \(64, 16\)"),
        (with_net(rotary_emb=False), "rotary_emb"),
        (with_net(max_text_len=10**9), "null_text_encodings"),
        (config("prior", timesteps=9), r"betas is \(8,\).*timesteps"),
        (config("prior", beta_schedule="linear"), "cosine beta_schedule in the file and linear"),
        (with_unets(dim=16), "Unet 1.*null_image_embed"),
        (with_unets(2), "Unet 2.*absent in the file"),
        (config("decoder", learned_variance=False), r"to_out\.weight"),
        (config("decoder", beta_schedule=["jsd"]), "cosine beta_schedule in the file and jsd"),
    ],
)
def test_the_first_misfit_is_named(tmp_path, wrong, message):
    with pytest.raises(CheckpointError, match=rf"model\.pth: .*{message}"):
        import_checkpoint(save(tmp_path, weights(*wrong)), wrong)


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("prior", "net.extra", "net.extra"),
        ("prior", "extra", "extra"),
        ("decoder", "unets.0.extra", "extra"),
        ("decoder", "unets.1.to_out.bias", "unets.1.to_out.bias"),
        ("decoder", "vaes.0.codebook", "VQGanVAE"),
    ],
)
def test_an_unknown_tensor_is_refused(tmp_path, kind, name, message):
    with pytest.raises(CheckpointError, match=message):
        import_checkpoint(save(tmp_path, weights(kind) | {name: torch.ones(2)}), config(kind))


def test_a_gap_in_the_ema_is_not_filled_from_the_online_weights(tmp_path):
    content = trainer_save("decoder")
    del content["ema"]["0.ema_model.to_out.bias"]
    with pytest.raises(CheckpointError, match="bias is absent in the file"):
        import_checkpoint(save(tmp_path, content), config("decoder"))


def test_a_missing_or_foreign_config_and_a_foreign_model_are_named(tmp_path):
    file = save(tmp_path, weights("decoder"))
    with pytest.raises(CheckpointError, match=r"no config.*--config"):
        import_checkpoint(file)
    with pytest.raises(ConfigError, match="no decoder section"):
        import_checkpoint(file, config("prior"))
    with pytest.raises(ConfigError, match="config is a PriorSection"):
        import_checkpoint(file, PriorSection(**config("prior")["prior"]))
    with pytest.raises(CheckpointError, match=r"neither a decoder nor a prior.*weight, bias"):
        import_checkpoint(save(tmp_path, torch.nn.Linear(1, 1).state_dict()))


@each_kind
def test_an_option_whose_tensors_the_file_cannot_have_is_refused(tmp_path, kind):
    with pytest.raises(CheckpointError, match="is absent in the file"):
        import_checkpoint(save(tmp_path, weights(kind)), config(kind, standardize_embeds=True))
