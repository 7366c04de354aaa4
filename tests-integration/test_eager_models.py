"""quant-dbr on whole models from other libraries, none of them edited."""

import itertools

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from quant_calib_runner import calibrate
from quant_dbr import convert, load, prepare, save, summary
from quant_observers import get_qconfig
from real_data import decibels, needs_photos, photos

X86 = {"": get_qconfig("x86")}
pytestmark = pytest.mark.filterwarnings("error::quant_dbr.DbrWarning")


def quantized(model, example, data, forward=None, config=X86, **options):
    prepared = prepare(model, config, example)
    calibrate(prepared, data, forward=forward, progress=False, **options)
    return prepared, convert(prepared, **options)


def first_tensor(value):
    return value if isinstance(value, torch.Tensor) else first_tensor(value[0])


def check_every_layer(prepared, converted, run):
    """Each int8 layer, given what the simulated one got, returns what that returned."""
    report = summary(converted)
    assert report.int8_share >= 0.9
    modules = dict(converted.named_modules())
    names = [row.name for row in report.rows if row.precision == "int8" and row.name in modules]
    figures = {}

    def compare(name):
        def hook(layer, args, kwargs, output):
            if name not in figures and first_tensor(output).any():
                actual = modules[name](*args, **kwargs)
                figures[name] = decibels(first_tensor(output), first_tensor(actual))

        return prepared.get_submodule(name).register_forward_hook(hook, with_kwargs=True)

    hooks = [compare(name) for name in names]
    with torch.no_grad():
        run(prepared)
    for hook in hooks:
        hook.remove()
    assert sorted(figures) == sorted(names)
    assert {name: db for name, db in figures.items() if db < 80} == {}


def state_bytes(model):
    unique = {x.data_ptr(): x for x in model.state_dict().values()}
    return sum(x.nbytes for x in unique.values())


@needs_photos
@pytest.mark.parametrize("target", ["x86", "x86_vnni"])
@pytest.mark.long
def test_resnet18_reaches_30_db(target):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images, config = photos("evaluation"), {"": get_qconfig(target)}
    prepared, int8 = quantized(model, (images[:1],), photos("calibration").split(20), None, config)
    check_every_layer(prepared, int8, lambda model: model(images[:2]))
    with torch.no_grad():
        expected, actual = (torch.cat([m(x) for x in images.split(20)]) for m in (model, int8))
    print(f"{target}: {decibels(expected, actual):.1f} dB")
    assert decibels(expected, actual) >= 30
    assert state_bytes(int8) <= 0.3 * state_bytes(model)


def reviews():
    """Plain, hedged and mixed opinions, so that some lie near the boundary."""
    subjects = ["The film", "Her new novel", "This small restaurant", "The second act", "My phone"]
    opinions = [
        *("is a delight from start to finish", "was dull and far too long", "is about average"),
        *("is not as bad as people say", "tries hard and mostly fails", "has its moments"),
        *("left me cold", "is exactly what you would expect", "could hardly be better"),
        "is clever, if a little pleased with itself",
    ]
    endings = [
        *(".", ", but I would not go back to it.", ", though the price is fair."),
        *(", and my friends agree.", ", which surprised nobody.", "; make of that what you will."),
        *(", at least on a rainy day.", ", yet something keeps drawing me in!"),
    ]
    return [f"{a} {b}{c}" for a, b, c in itertools.product(subjects, opinions, endings)]


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.long)])
def test_distilbert_agrees_with_float(attention, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(name, attn_implementation=attention).eval()

    def encode(sentences):
        return tokenizer(sentences, padding=True, return_tensors="pt")

    seen = encode(["What a waste of an evening.", "Warm, funny and wise, with a fine cast."])
    prepared, int8 = quantized(model, seen, [seen])
    check_every_layer(prepared, int8, lambda model: model(**seen))
    batches = [encode(reviews()[start : start + 50]) for start in range(0, 400, 50)]
    with torch.no_grad():
        expected, actual = (torch.cat([m(**x).logits for x in batches]) for m in (model, int8))
    agreement = (expected.argmax(1) == actual.argmax(1)).float().mean()
    print(f"{attention}: {agreement:.2%}, {decibels(expected, actual):.1f} dB")
    assert 0.2 < expected.argmax(1).float().mean() < 0.8
    assert agreement >= 0.98
    assert state_bytes(int8) <= 0.3 * state_bytes(model)
    save(int8, tmp_path / "int8.safetensors")
    loaded = load(model, tmp_path / "int8.safetensors")
    assert torch.equal(loaded(**batches[0]).logits, actual[:50])


def test_whisper_generates():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    time = torch.arange(32000) / 16000
    sounds = [(torch.sin(2765 * time**power) * time.sin() / 4).numpy() for power in (1, 1.5)]
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    seen, unseen = extract(sounds, sampling_rate=16000, return_tensors="pt").input_features.split(1)

    def generate(model, features=seen):
        return model.generate(features, language="en", max_new_tokens=6)

    start = torch.tensor([[model.config.decoder_start_token_id]])
    example = {"input_features": seen, "decoder_input_ids": start}
    prepared, int8 = quantized(model, example, [seen], generate)
    check_every_layer(prepared, int8, generate)
    tokens = generate(int8, unseen)
    assert tokens.numel()
    forced = {"input_features": unseen, "decoder_input_ids": torch.cat([start, tokens], 1)}
    with torch.no_grad():
        assert decibels(model(**forced).logits, int8(**forced).logits) > 15


def test_gpt2_with_its_conv1d_and_tied_weights_continues_a_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    text = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt")
    prepared, int8 = quantized(model, text, [text])
    assert sum(row.op == "addmm" and row.precision == "int8" for row in summary(int8).rows) == 24
    check_every_layer(prepared, int8, lambda model: model(**text))
    assert state_bytes(int8) <= 0.26 * state_bytes(model)
    assert tokenizer.decode(int8.generate(**text, max_new_tokens=1)[0, -1]) == " Friday"


def settled(model, images):
    """With random weights, BatchNorm needs real statistics for any signal to get through."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
    with torch.no_grad():
        model(images)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ssdlite320_mobilenet_v3_large", {}),
        ("fasterrcnn_resnet50_fpn", {"min_size": 128, "rpn_post_nms_top_n_test": 30}),
    ],
    ids=["ssdlite", "faster-rcnn"],
)
def test_torchvisions_detectors_find_boxes(name, options):
    torch.manual_seed(0)
    build = getattr(torchvision.models.detection, name)
    images = [torch.rand(3, 120 + 16 * index, 160) for index in range(4)]
    model = settled(build(weights_backbone=None, num_classes=4, **options).eval(), images)
    prepared, int8 = quantized(model, (images[:1],), [images], lambda model, x: model(x))
    check_every_layer(prepared, int8, lambda model: model(images[1:3]))
    found = int8(images[1:3])
    assert [set(x) for x in found] == [{"boxes", "scores", "labels"}] * 2
    assert all(len(x["boxes"]) and x["boxes"].isfinite().all() for x in found)


class Ponder(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = nn.Conv2d(3, 16, 3), nn.Conv2d(3, 16, 5)
        self.step, self.out = nn.Parameter(torch.randn(16, 16) / 4), nn.Linear(16, 5)

    def forward(self, x):
        h = (self.bright(x) if x.mean() > 0 else self.dark(x)).relu_().mean((2, 3))
        for _ in range(int(x.std().round())):
            h = torch.tanh(h @ self.step) + h
        return {"logits": self.out(h)}


def test_branches_and_loops_that_the_example_never_took():
    torch.manual_seed(0)
    model = Ponder().eval()
    data = [torch.randn(8, 3, 9, 9) * std + mean for std in (0.3, 1, 3) for mean in (1, -1)]
    prepared, int8 = quantized(model, (data[0],), data)
    assert [row.precision for row in summary(int8).rows] == ["int8"] * 4
    check_every_layer(prepared, int8, lambda model: [model(x) for x in data])
    for x in data:
        assert decibels(prepared(x)["logits"], int8(x)["logits"]) > 45
        assert decibels(model(x)["logits"], int8(x)["logits"]) > 30


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 32, padding_idx=0)
        self.lstm = nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(96, 7)

    def forward(self, ids):
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.words(ids), (ids != 0).sum(1), True, False)
        return self.tags(rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def test_lstm_with_an_embedding():
    torch.manual_seed(0)
    model, ids = Tagger().eval(), torch.randint(1, 500, (12, 14)).tril(2)
    prepared, int8 = quantized(model, (ids[:2],), ids[:8].split(4))
    check_every_layer(prepared, int8, lambda model: model(ids[8:]))
    assert decibels(model(ids[8:]), int8(ids[8:])) > 30
    assert state_bytes(int8) <= 0.3 * state_bytes(model)
