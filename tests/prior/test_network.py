import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dalle2_prior import DiffusionPriorNetwork
from dalle2_prior.transformer import CausalBias, rotation
from diffusion_core import ConfigError, InputError
from diffusion_core.backbone import Condition, drop, join

from .fakes import WIDTH, make_network, seed, texts, unit_vectors

NOISY = torch.randn(3, WIDTH, generator=seed(5))
TIMES = torch.tensor([0, 3, 7])

network_options = st.fixed_dictionaries(
    {
        "dim": st.sampled_from([8, WIDTH]),
        "image_embed_dim": st.just(WIDTH),
        "depth": st.integers(1, 3),
        "dim_head": st.sampled_from([4, 40]),
        "num_timesteps": st.sampled_from([None, 8]),
        "max_text_len": st.sampled_from([1, 4, 6]),
    }
    | dict.fromkeys(["num_time_embeds", "num_image_embeds", "num_text_embeds"], st.integers(1, 2))
    | dict.fromkeys(["self_cond", "norm_in", "normformer", "rotary_emb", "cosine_sim_attn"], st.booleans())
)


def output(net, **inputs):
    torch.manual_seed(1)
    return net(NOISY, TIMES, **texts() | inputs)


@pytest.mark.parametrize(
    "option",
    [
        {"depth": 1},
        {"dim": 8, "image_embed_dim": WIDTH},
        {"dim_head": 4},
        {"heads": 3},
        {"ff_mult": 2},
        {"num_timesteps": 8},
        {"num_time_embeds": 2},
        {"num_image_embeds": 2},
        {"num_text_embeds": 2},
        {"max_text_len": 2},
        {"self_cond": True},
        {"norm_in": True},
        {"norm_out": False},
        {"attn_dropout": 0.5},
        {"ff_dropout": 0.5},
        {"final_proj": False},
        {"normformer": True},
        {"rotary_emb": False},
        {"cosine_sim_attn": False},
        {"position_bias_scale": 128},
    ],
    ids=str,
)
def test_each_option_changes_the_output(option):
    changed = output(make_network(**option))
    assert changed.shape == NOISY.shape
    assert not torch.allclose(changed, output(make_network()), atol=1e-3)


def test_dropout_is_off_in_eval_mode():
    assert_close(output(make_network(attn_dropout=0.5, ff_dropout=0.5).eval()), output(make_network()))


def test_dividing_by_the_largest_feature_flips_an_all_negative_output():
    nets = [make_network(divide_by_max=divide) for divide in (False, True)]
    for net in nets:
        net.query.data -= 100
    assert_close(output(nets[1]), -output(nets[0]), atol=0.05, rtol=0.05)


def test_encodings_may_have_a_width_of_their_own():
    assert (
        output(make_network(text_encodings_dim=6), text_encodings=torch.randn(3, 4, 6)).shape == NOISY.shape
    )


@given(network_options)
def test_a_kept_prefix_gives_the_same_as_one_pass(options):
    net = make_network(**options)
    prefix = net.prepare(join([drop(Condition(3, **texts()))], 3))
    assert prefix.cache and not prefix.pending
    assert_close(net(NOISY, TIMES, condition=prefix), output(net), atol=1e-4, rtol=1e-4)


@given(network_options)
def test_guidance_extrapolates_from_the_pass_without_text(options):
    net = make_network(**options)
    guided = net.forward_with_cond_scale(NOISY, TIMES, **texts(), cond_scale=3)
    assert_close(guided, 3 * output(net) - 2 * output(net, text_cond_drop_prob=1), atol=2e-4, rtol=1e-4)


@given(network_options)
def test_an_item_does_not_depend_on_its_batch(options):
    net = make_network(**options)
    alone = net(NOISY[1:2], TIMES[1:2], **{name: x[1:2] for name, x in texts().items()})
    assert_close(alone, output(net)[1:2], atol=1e-4, rtol=1e-4)


def test_dropping_removes_the_text_and_keeps_the_noisy_input():
    net = make_network()
    dropped = output(net, text_cond_drop_prob=1)
    assert_close(output(net, **texts(number=2), text_cond_drop_prob=1), dropped)
    assert not torch.allclose(net(-NOISY, TIMES, **texts(), text_cond_drop_prob=1), dropped, atol=1e-2)


def test_absent_encodings_are_all_padding_and_long_ones_are_cut():
    net = make_network()
    assert_close(output(net, text_encodings=None), output(net, text_encodings=torch.zeros(3, 2, WIDTH)))
    long = torch.randn(3, 9, WIDTH)
    with pytest.warns(UserWarning, match="text_encodings .* cut to 5") as said:
        for _ in range(2):
            assert_close(output(net, text_encodings=long), output(net, text_encodings=long[:, :5]))
    assert len(said) == 1


@pytest.mark.filterwarnings("error")
def test_cutting_only_padding_is_no_cause_for_a_warning():
    net, words = make_network(), torch.randn(3, 5, WIDTH)
    padded = torch.cat((words, torch.zeros(3, 4, WIDTH)), dim=1)
    assert_close(output(net, text_encodings=padded), output(net, text_encodings=words))


def test_an_omitted_estimate_is_zeros():
    net = make_network(self_cond=True)
    assert_close(output(net), output(net, self_cond=torch.zeros_like(NOISY)))
    assert not torch.allclose(output(net), output(net, self_cond=NOISY), atol=1e-3)


def test_bias_is_causal_and_counts_the_null_key_as_key_zero():
    bias = CausalBias(heads=1)
    bias.weight.data = torch.arange(32.0)[:, None]
    assert bias.between(torch.arange(3), 3)[:, 0].tolist() == [
        [0, 0, -math.inf, -math.inf],
        [1, 0, 0, -math.inf],
        [2, 1, 0, 0],
    ]
    by_distance = bias.between(torch.tensor([300]), 301)[0, 0].flip(0)[1:]
    assert by_distance[[15, 16, 18, 19, 32, 64, 112, 113, 300]].tolist() == [
        15,
        16,
        16,
        17,
        21,
        26,
        30,
        31,
        31,
    ]


def test_rotation_turns_adjacent_pairs_of_the_first_32_features():
    turned = rotation(torch.tensor([2]), 34)(torch.tensor([1.0, 0.0]).repeat(17).view(1, 1, 1, 34)).view(
        17, 2
    )
    angles = torch.cat((2 * 10000 ** -(torch.arange(16) / 16), torch.zeros(1)))
    assert_close(turned, torch.stack((angles.cos(), angles.sin()), dim=1))


def test_bf16_tells_late_timesteps_apart():
    tokens = make_network().bfloat16().to_time_tokens(torch.tensor([997, 998, 999]))
    assert len(tokens.unique(dim=0)) == 3


@pytest.mark.parametrize("encodings", [texts()["text_encodings"], None], ids=["encodings", "none"])
def test_compiles_as_one_graph(encodings):
    net = make_network(depth=2, self_cond=True)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    inputs = {"text_encodings": encodings, "text_cond_drop_prob": 0.5}
    assert_close(output(compiled, **inputs), output(net, **inputs))


def test_saves_and_loads(tmp_path):
    net = make_network(normformer=True)
    net.query.data += 1
    net.save_pretrained(tmp_path)
    assert_close(output(DiffusionPriorNetwork.from_pretrained(tmp_path)), output(net))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dept": 2}, "Did you mean 'depth'"),
        ({"heads": 0}, "heads is 0"),
        ({"dim_head": 7}, "dim_head is 7.*even"),
        ({"final_proj": False, "image_embed_dim": 8}, "final_proj is off"),
        ({"divide_by_max": True, "norm_out": False}, "needs norm_out"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        make_network(**options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text_embed": None}, "text_embed is missing"),
        ({"text_embed": unit_vectors(2)}, r"text_embed is float32 of shape \(2, 16\).*\(3, 16\)"),
        ({"text_encodings": torch.ones(3, 4, 9)}, r"text_encodings .*\(3, 4, 9\).*\(3, tokens, 16\)"),
        ({"self_cond": NOISY}, "without self_cond=True"),
        ({"text_cond_drop_prob": 2}, "text_cond_drop_prob is 2"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(InputError, match=message):
        output(make_network(), **inputs)


def test_a_table_of_timesteps_takes_only_integers():
    assert_close(make_network()(NOISY, TIMES.float(), **texts()), output(make_network()))
    with pytest.raises(InputError, match=r"diffusion_timesteps is float32.*integer"):
        make_network(num_timesteps=8)(NOISY, TIMES.float(), **texts())
