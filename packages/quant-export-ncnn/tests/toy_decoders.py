"""Small random decoders with Optimum's signature, in the manner of GPT-2, of Llama and of T5."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import nn

WORDS, WIDTH, HEADS, LAYERS, POSITIONS = 100, 64, 4, 2, 1024
DEPTH, LEAST = WIDTH // HEADS, torch.finfo(torch.float32).min


def by_head(x):
    return x.view(x.shape[0], x.shape[1], -1, DEPTH).transpose(1, 2)


def attend(queries, keys, values, adjust):
    if (groups := HEADS // int(keys.shape[1])) > 1:
        keys, values = (
            x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (keys, values)
        )
    weights = adjust(queries @ keys.transpose(2, 3) / DEPTH**0.5).softmax(-1)
    return (weights @ values).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.q, self.out, self.cross_q = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.k, self.v = (nn.Linear(WIDTH, heads * DEPTH) for _ in range(2))
        self.cross_k, self.cross_v = (nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, past, adjust, turn=lambda x: x, cross=None):
        h = self.norm(x)
        present = [turn(by_head(self.k(h))), by_head(self.v(h))]
        present = [torch.cat(pair, 2) for pair in zip(past, present, strict=False)] or present
        x = x + self.out(attend(turn(by_head(self.q(h))), *present, adjust))
        x = x + attend(by_head(self.cross_q(x)), *cross) if cross else x
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))), present


class Gpt2(nn.Module):
    heads = HEADS

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block(self.heads) for _ in range(LAYERS))
        self.head, self.distances = nn.Linear(WIDTH, WORDS), nn.Embedding(16, HEADS)

    def forward(self, ids, mask, positions, *past):
        places = torch.arange(mask.shape[1])
        allowed = (places <= places[past[0].shape[2] :, None]) & (mask[:, None, None] > 0)
        x, turn, adjust = self.start(ids, positions, allowed)
        presents = []
        for index, block in enumerate(self.blocks):
            x, present = block(x, past[2 * index : 2 * index + 2], adjust, turn)
            presents += present
        return self.head(x), *presents

    def start(self, ids, positions, allowed):
        x = self.words(ids) + self.places(positions)
        return x, lambda x: x, lambda scores: torch.where(allowed, scores, LEAST)


class Llama(Gpt2):
    heads = HEADS // 2

    def start(self, ids, positions, allowed):
        angles = positions[..., None] * 1e4 ** (-torch.arange(0, DEPTH, 2) / DEPTH)
        angles = torch.cat([angles, angles], -1)[:, None]

        def turn(x):
            first, second = x[..., : DEPTH // 2], x[..., DEPTH // 2 :]
            return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        return self.words(ids), turn, lambda scores: scores + (1 - allowed.float()) * LEAST


class T5(Gpt2):
    """Its branch for a step has no causal mask, as in old exports."""

    def forward(self, ids, encoded, encoder_mask, *past):
        places = torch.arange(ids.shape[1] + (past[0].shape[2] if past else 0))
        behind = places[past[0].shape[2] if past else 0 :, None] - places
        bias = self.distances(behind.clamp(0, 15)).permute(2, 0, 1)[None]
        bias = bias if past else bias + (behind < 0).float() * LEAST
        padding = (1 - encoder_mask[:, None, None].float()) * LEAST
        x, presents = self.words(ids), []
        for index, block in enumerate(self.blocks):
            own, cross = past[4 * index : 4 * index + 2], past[4 * index + 2 : 4 * index + 4]
            cross = cross or [by_head(layer(encoded)) for layer in (block.cross_k, block.cross_v)]
            x, present = block(x, own, bias.add, cross=(*cross, padding.add))
            presents += [*present, *([] if past else cross)]
        return self.head(x), *presents


def _export(model, inputs, outputs, path):
    """`inputs` has each one's example and dynamic axes."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(model.eval(), tuple(x for x, _ in inputs.values()), path),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
            dynamo=False,
        )
    return path


def _ones(length, name):
    return torch.ones(1, length, dtype=torch.int64), {1: name} if name else {}


def decoder(kind, path, one_token=False):
    names = [f"{layer}.{x}" for layer in range(LAYERS) for x in ("key", "value")]
    new = (1, None) if one_token else (3, "new")
    inputs = {"input_ids": _ones(*new), "attention_mask": _ones(5 + new[0], "total")}
    inputs["position_ids"] = _ones(*new)
    for name in names:
        inputs[f"past_key_values.{name}"] = torch.ones(1, kind.heads, 5, DEPTH), {2: "past"}
    return _export(kind(), inputs, ["logits", *(f"present.{x}" for x in names)], path)


def merged(path):
    parts = [f"{side}.{x}" for side in ("decoder", "encoder") for x in ("key", "value")]
    names = [f"{layer}.{x}" for layer in range(LAYERS) for x in parts]
    outputs = ["logits", *(f"present.{x}" for x in names)]
    given = {"input_ids": _ones(3, "new")}
    given["encoder_hidden_states"] = torch.ones(1, 7, WIDTH), {1: "encoded"}
    given["encoder_attention_mask"] = _ones(7, "encoded")
    prompt = onnx.load(_export(T5(), given, outputs, path))
    for name in names:
        length, axis = (7, "encoded") if "encoder" in name else (5, "past")
        given[f"past_key_values.{name}"] = torch.ones(1, HEADS, length, DEPTH), {2: axis}
    step = onnx.load(_export(T5(), given, [x for x in outputs if "encoder" not in x], path)).graph
    empty = onnx.numpy_helper.from_array(np.zeros((0, HEADS, 1, DEPTH), "f"))
    dummies = [
        helper.make_node("Constant", [], [x], value=empty) for x in outputs if "encoder" in x
    ]
    results = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in outputs]
    branches = {
        name: helper.make_graph([*graph.node, *more], name, [], results, graph.initializer)
        for name, graph, more in (("then_branch", step, dummies), ("else_branch", prompt.graph, []))
    }
    inputs = {x.name: x for x in (*prompt.graph.input, *step.input)}
    inputs["use_cache_branch"] = helper.make_tensor_value_info(
        "use_cache_branch", TensorProto.BOOL, [1]
    )
    choice = helper.make_node("If", ["use_cache_branch"], outputs, **branches)
    prompt.graph.CopyFrom(helper.make_graph([choice], "merged", list(inputs.values()), results))
    onnx.save(prompt, path)
    return path


def sequences(count, encoded=False, seed=0):
    random = np.random.default_rng(seed)
    samples = [
        {"input_ids": random.integers(0, WORDS, (1, random.integers(4, 24)))} for _ in range(count)
    ]
    for sample in samples if encoded else ():
        shape = 1, random.integers(2, 12), WIDTH
        sample["encoder_hidden_states"] = random.standard_normal(shape, np.float32)
    return samples


def steps(path, stops, padding=0):
    """The inputs of the steps that end at these lengths, each with ONNX Runtime's outputs."""
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(1)
    specs, outputs = (
        {x.name: x for x in session.get_inputs()},
        [x.name for x in session.get_outputs()],
    )
    ids, mask = random.integers(0, WORDS, (1, stops[-1])), np.arange(stops[-1])[None] >= padding
    known = {
        name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f")
        for name, x in specs.items()
        if "past" in name
    }
    if encoded := specs.get("encoder_hidden_states"):
        known[encoded.name] = random.standard_normal((1, 9, encoded.shape[2]), np.float32)
    known["encoder_attention_mask"] = (np.arange(9)[None] < 9 - padding).astype(np.int64)
    for start, stop in zip([0, *stops], stops, strict=False):
        known["input_ids"], known["use_cache_branch"] = ids[:, start:stop], np.array([start > 0])
        known["attention_mask"] = mask[:, :stop].astype(np.int64)
        known["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, start:stop]
        feed = {name: known[name] for name in specs}
        found = {k: x for k, x in zip(outputs, session.run(None, feed), strict=True) if x.size}
        known |= {k.replace("present", "past_key_values"): x for k, x in found.items()}
        yield feed, found
