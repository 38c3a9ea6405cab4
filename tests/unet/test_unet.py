import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from dalle2_unet import Unet
from dalle2_unet.config import UnetConfig
from diffusion_core import ConfigError, InputError

from .tiny import LEAN, SMALL, WITH_TEXT, differ, inputs_for, unet

FULL = WITH_TEXT | {"cond_on_image_embeds": True}

# Each option, with a value that is not the default and the options under which it matters.
EFFECTS = {
    "dim": (16, {}),
    "dim_mults": ((2, 1, 2), {}),
    "channels": (4, {}),
    "channels_out": (5, {}),
    "cond_on_image_embeds": (False, {}),
    "num_image_tokens": (1, {}),
    "add_image_embeds_to_time": (False, {}),
    "image_embed_mlp": (True, {}),
    "cond_on_text_encodings": (False, {}),
    "max_text_len": (6, {}),
    "cond_dim": (6, {}),
    "num_time_tokens": (1, {}),
    "lowres_cond": (True, {}),
    "lowres_noise_cond": (True, {"lowres_cond": True}),
    "self_cond": (True, {}),
    "cross_attn": (False, {"cond_on_text_encodings": False}),
    "self_attn": ((False, True), {}),
    "sparse_attn": (True, {}),
    "attend_at_middle": (False, {}),
    "attn_dim_head": (8, {}),
    "attn_heads": (1, {}),
    "cosine_sim_cross_attn": (True, {}),
    "cosine_sim_self_attn": (True, {}),
    "self_attn_scale": (1.0, {}),
    "sparse_attn_scale_values": (False, {"sparse_attn": True}),
    "layout": ("lean", {}),
    "num_resnet_blocks": ((1, 2), {}),
    "resnet_groups": ((2, 4), {}),
    "resnet_weight_standardization": (True, {}),
    "resnet_pre_norm": (True, {}),
    "zero_init_residual": (True, {}),
    "memory_efficient": (True, {}),
    "scale_skip_connection": (True, {}),
    "patch_size": (2, {}),
    "init_dim": (4, {}),
    "init_cross_embed": (False, {}),
    "init_cross_embed_kernel_sizes": ((3, 5), {}),
    "init_conv_kernel_size": (3, {"init_cross_embed": False}),
    "cross_embed_downsample": (True, {}),
    "cross_embed_downsample_kernel_sizes": ((2, 6), {"cross_embed_downsample": True}),
    "pixel_unshuffle_downsample": (False, {}),
    "pixel_shuffle_upsample": (False, {}),
    "transposed_conv_upsample": (True, {}),
    "combine_upsample_fmaps": (True, {}),
    "final_conv_kernel_size": (3, {}),
}


def run(net, **changes):
    return net(**inputs_for(net.config) | changes)


def test_no_option_lacks_a_test():
    tested_below = {"kind", "image_embed_dim", "text_embed_dim", "checkpoint_during_training"}
    in_test_sketch = {"sketch_size", "sketch_dim", "sketch_ratio"}
    assert set(EFFECTS) | tested_below | in_test_sketch == set(UnetConfig.model_fields)


@pytest.mark.parametrize("name", EFFECTS)
def test_option_changes_the_output(name):
    value, setting = EFFECTS[name]
    with torch.no_grad():
        assert differ(run(unet(**FULL | setting)), run(unet(**FULL | setting | {name: value})))


@settings(max_examples=12)
@given(st.sets(st.sampled_from(sorted(EFFECTS)), min_size=8), st.sampled_from([(1,), (1, 2), (2, 1)]))
def test_any_options_train_every_parameter_and_keep_items_apart(names, dim_mults):
    options = FULL | {name: EFFECTS[name][0] for name in names} | {"dim_mults": dim_mults}
    if len(dim_mults) == 1:
        options |= {"self_attn": True, "num_resnet_blocks": 1, "resnet_groups": 2}
    if "layout" in names:
        options |= {"memory_efficient": False, "init_dim": None}
    if "cross_attn" in names or "image_embed_mlp" in names:
        options |= {"cond_on_text_encodings": False, "add_image_embeds_to_time": True}
    net = unet(**options)
    inputs = inputs_for(net.config, batch=3, size=16)
    output = net(**inputs)
    output.square().sum().backward()
    assert [name for name, p in net.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    assert_close(net(**{name: x[1:2] for name, x in inputs.items()}), output[1:2], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["time", "image_embed", "text_encodings", "lowres_cond_img", "lowres_noise_level", "self_cond"]
)
def test_argument_changes_the_output(name):
    net = unet(**FULL, lowres_cond=True, lowres_noise_cond=True, self_cond=True)
    assert differ(run(net), run(net, **{name: inputs_for(net.config)[name].flip(0)}))


@pytest.mark.parametrize(("name", "drop"), [("image_embed", "image"), ("text_encodings", "text")])
def test_a_dropped_condition_is_unseen(name, drop):
    net, dropped = unet(**FULL), {f"{drop}_cond_drop_prob": 1.0}
    assert_close(run(net, **dropped), run(net, **dropped, **{name: 2 * inputs_for(net.config)[name]}))
    assert differ(run(net), run(net, **dropped))


def test_omitted_self_cond_is_zeros_and_zero_encodings_are_padding(recwarn):
    net = unet(**FULL, self_cond=True)
    inputs = inputs_for(net.config)
    assert_close(run(net, self_cond=None), run(net, self_cond=torch.zeros_like(inputs["x"])))
    padded = torch.nn.functional.pad(inputs["text_encodings"], (0, 0, 0, 3))
    assert_close(run(net, text_encodings=padded), run(net))
    assert not recwarn


def test_a_text_that_does_not_fit_is_cut_with_one_warning():
    net = unet(**FULL)
    long = inputs_for(net.config)["text_encodings"][:, :1].repeat(1, 6, 1)
    with pytest.warns(UserWarning, match="cut to 4") as said:
        for _ in range(2):
            assert_close(run(net, text_encodings=long), run(net, text_encodings=long[:, :4]))
    assert len(said) == 1


def test_guidance_extrapolates_the_prediction_and_not_the_variance():
    net = unet(**FULL, channels_out=6, self_cond=True)
    kept, dropped = run(net), run(net, image_cond_drop_prob=1.0, text_cond_drop_prob=1.0)
    guided = net.forward_with_cond_scale(**inputs_for(net.config), cond_scale=3.0)
    assert_close(guided[:, :3], (dropped + 3 * (kept - dropped))[:, :3])
    assert_close(guided[:, 3:], kept[:, 3:])
    assert_close(net.forward_with_cond_scale(**inputs_for(net.config)), kept)


def test_checkpointing_saves_fewer_values_and_gives_the_same_gradients():
    def step(net, **changes):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = run(net, **changes).square().mean()
        return sum(saved), torch.autograd.grad(loss, list(net.parameters()))

    plain, recomputing = step(unet(**FULL)), unet(**FULL, checkpoint_during_training=True)
    assert step(recomputing)[0] < plain[0] / 4
    assert_close(step(recomputing)[1], plain[1])
    assert step(recomputing, disable_checkpoint=True)[0] == plain[0]


@pytest.mark.parametrize("pre_norm", [False, True])
def test_zeroed_residual_branches_start_as_the_identity(pre_norm):
    net = Unet(**SMALL, zero_init_residual=True, resnet_pre_norm=pre_norm)
    net.middle.register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    seen = []
    assert not run(net).any()
    assert_close(*seen[0])


def test_half_precision_tells_neighbouring_times_apart():
    net = unet(**LEAN).bfloat16()
    assert differ(run(net, time=torch.tensor([998, 998])), run(net, time=torch.tensor([999, 999])))


def test_compiles_without_a_graph_break():
    net = unet(**FULL, sparse_attn=True, self_cond=True, lowres_cond=True, combine_upsample_fmaps=True)
    assert_close(torch.compile(net, backend="eager", fullgraph=True)(**inputs_for(net.config)), run(net))


def test_saving_keeps_the_function_and_what_was_left_unset(tmp_path):
    net = unet(**FULL)
    net.save_pretrained(tmp_path)
    loaded = Unet.from_pretrained(tmp_path)
    assert_close(run(loaded), run(net))
    assert "lowres_cond" not in loaded.config.model_fields_set


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim_mult": (1,)}, "Did you mean 'dim_mults'"),
        ({"self_attn": (True,)}, r"self_attn is \(True,\)"),
        ({"resnet_groups": 3}, "resnet_groups is 3"),
        ({"cond_on_text_encodings": True}, "needs text_embed_dim"),
        ({"cond_on_image_embeds": True, "image_embed_dim": None}, "needs image_embed_dim"),
        (WITH_TEXT | {"cross_attn": False}, "needs cross_attn"),
        ({"layout": "lean", "memory_efficient": True}, "patch_size"),
        ({"final_conv_kernel_size": 2}, "should be odd"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        unet(**options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(2, 1, 8, 8)}, r"x is float32 of shape \(2, 1, 8, 8\).*\(batch, 3,"),
        ({"x": torch.zeros(2, 3, 8, 7)}, "x is 8 by 7.*multiples of 2"),
        ({"time": torch.zeros(3)}, r"time is .*\(2\)"),
        ({"image_embed": None}, "image_embed is missing"),
        ({"image_embed": torch.zeros(2, 7)}, r"image_embed is .*\(2, 6\)"),
        ({"text_encodings": torch.zeros(2, 3, 7)}, r"text_encodings is .*\(2, tokens, 5\)"),
        ({"lowres_cond_img": torch.zeros(2, 3, 8, 8)}, "without lowres_cond"),
        ({"self_cond": torch.zeros(2, 3, 8, 8)}, "without self_cond"),
        ({"image_cond_drop_prob": 2}, "image_cond_drop_prob is 2"),
        ({"image_embeds": None}, "Did you mean 'image_embed'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        run(unet(**FULL), **changes)
