"""`load_network` with the caller's own class."""

import pytest
import torch
from torch import nn

import modelops
from modelops.base.errors import CannotRunError, InputError
from modelops.families.stylegan.network.generator import Generator
from modelops.families.stylegan.network.layers import Arguments
from tests.families.stylegan.checkout import Encoder, TriPlaneGenerator, as_plain_class, built, persistent, trained_eg3d
from tests.families.stylegan.pickles import convert, save, tiny
from tests.support.command_line import ok

X = torch.linspace(-3, 3, 12).reshape(3, 4)


@pytest.fixture
def encoder():
    """Saved as input.pkl, with a positional argument, running statistics and an attribute that was set later."""
    network = built(Encoder, 4, outputs=5, slope=0.3)
    network.train()(X)
    network.eval().offset = 1.5
    save({"E": persistent(network)})
    return network


def own(source, network_class, part=None):
    return modelops.load_network(source, part, network_class=network_class)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_class_gets_the_arguments_the_attributes_and_the_weights(encoder, store):
    ok("transform", "--model", "input.pkl", "--name", "encoder")
    for source in ("input.pkl", "encoder@v1"):
        network = own(source, Encoder, "E")
        assert type(network) is Encoder and not network.training
        assert torch.equal(network(X), encoder(X)) and not network(X).requires_grad
        assert network.body[1].num_batches_tracked == 1


def test_a_cast_checkpoint_loads_in_the_precision_of_the_class(encoder):
    convert("input.pkl", "--to", "pytorch", "--apply", "cast", "--dtype", "bfloat16")
    assert torch.equal(own("converted.pt", Encoder).body[0].weight, encoder.body[0].weight.bfloat16().float())


def test_eg3d_gets_the_attributes_and_the_buffer_that_training_added():
    generator = trained_eg3d()
    converted = convert(save({"G_ema": persistent(generator)}))[1]
    network = own("converted.pt", TriPlaneGenerator)
    assert torch.equal(network(X), generator(X))
    assert torch.equal(network.dataset_label_std, generator.dataset_label_std)

    del converted["attributes"]  # as release 1 wrote it
    torch.save(converted, "old.pt")
    with pytest.warns(UserWarning, match="neural_rendering_resolution.*Convert the original") as caught:
        assert own("old.pt", TriPlaneGenerator).neural_rendering_resolution == 64
    assert caught[0].filename == __file__


def test_a_dict_attribute_keeps_the_type_that_the_constructor_gave_it():
    def dotted(rendering_kwargs, **others):
        return TriPlaneGenerator(rendering_kwargs=Arguments(rendering_kwargs), **others)

    assert own(save({"G_ema": persistent(trained_eg3d())}), dotted).rendering_kwargs.ray_end == 3.3


def test_a_class_that_recorded_no_arguments_gets_the_attributes_that_it_names():
    original = Encoder(4, slope=0.3).eval()
    original.offset = 1.5
    with pytest.warns(UserWarning, match="take their defaults: outputs, num_fp16_res") as caught:
        network = own(save({"E": as_plain_class(original)}), Encoder)
    assert torch.equal(network(X), original(X)) and caught[0].filename == __file__


def test_an_argument_that_was_kept_only_as_text_is_warned_of(encoder):
    encoder._init_kwargs["num_fp16_res"] = nn.BatchNorm1d
    with pytest.warns(UserWarning, match="only as text.*BatchNorm1d"):
        own(save({"E": persistent(encoder)}), Encoder)


def test_a_stylegan2_network_can_be_built_from_the_callers_class_too():
    class Mine(Generator):
        pass

    source, z = save(tiny()), torch.ones(1, 6)
    assert isinstance(network := own(source, Mine), Mine)
    assert torch.equal(network(z), modelops.load_network(source)(z))


def with_other_layers(network):
    network.body = nn.Sequential(nn.Linear(4, 6))
    network.head = nn.Linear(1, 1, bias=False)


def with_tied_tensors(network):
    network.body[1].bias = network.body[0].bias


def with_integers(network):
    network.body[1].running_mean = torch.zeros(5, dtype=torch.long)


def with_a_module_for_an_attribute(network):
    network.slope = nn.PReLU()


def with_a_fixed_attribute(network):
    network.__class__ = type("Fixed", (Encoder,), {"offset": property(lambda self: 0)})


@pytest.mark.parametrize(
    ("edit", "reasons"),
    [
        (
            with_other_layers,
            [
                'Missing key(s) in state_dict: "head.weight"',
                '"body.1.running_var"',
                "size mismatch for body.0.weight",
            ],
        ),
        (with_tied_tensors, ["body.0.bias does not keep its stored values"]),
        (with_integers, ["body.1.running_mean does not keep its stored values"]),
        (with_a_module_for_an_attribute, ["the attribute slope is 0.3, but the class has a PReLU"]),
        (with_a_fixed_attribute, ["offset cannot be set to 1.5"]),
    ],
)
def test_a_class_that_does_not_fit_is_told_why(encoder, edit, reasons):
    def edited(*args, **kwargs):
        edit(network := Encoder(*args, **kwargs))
        return network

    with pytest.raises(CannotRunError, match=r"edited does not fit E \(Encoder\)") as caught:
        own("input.pkl", edited)
    assert all(reason in str(caught.value) for reason in reasons), caught.value


@pytest.mark.parametrize(
    ("network_class", "reason"),
    [
        (nn.ReLU, r"building it with \(4, outputs=5, slope=0.3\) raised TypeError"),
        (nn.ReLU(), "not an instance of ReLU"),
        ("Encoder", "must be a function or None, not 'Encoder'"),
        (lambda *args, **kwargs: None, "must give a torch.nn.Module"),
    ],
)
def test_anything_that_builds_no_module_is_refused(encoder, network_class, reason):
    with pytest.raises(InputError, match=reason):
        own("input.pkl", network_class)


def test_a_family_without_stored_arguments_is_refused(jasper_v1):
    with pytest.raises(CannotRunError, match="leave network_class out"):
        own(jasper_v1, Encoder)
