"""Arrays from files and from Python, in every form, give the same samples."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from quant_export_ncnn import QuantizeError
from quant_export_ncnn._data.dataset import Dataset
from quant_export_ncnn._data.reservoir import SampleReservoir
from quant_export_ncnn._data.store import SampleStore
from quant_export_ncnn._ncnn.ports import Input
from toys import contents, noise, quantize

IMAGE = Input(name="x", shape=(1, 3, 4, 5), dtype="float32", batch_axis=0)
IDS = Input(name="ids", shape=(1, None), dtype="int64", batch_axis=0)
VALUES = noise(6, 3, 4, 5)


def stream(data, inputs=(IMAGE,)):
    return Dataset(data, inputs, pytest.fail, pytest.fail)


def read(data, inputs=(IMAGE,)):
    return np.concatenate([sample.arrays[0] for sample in stream(data, inputs)])


def refilled():
    buffer = np.empty_like(VALUES[0])
    for row in VALUES:
        buffer[:] = row
        yield buffer


@pytest.mark.parametrize(
    "data",
    [
        VALUES,
        VALUES[:, None],
        list(VALUES),
        VALUES.astype(np.float64),
        VALUES.tolist(),
        [VALUES[:4], VALUES[4:]],
        {"x": VALUES, "label": np.arange(6)},
        [{"in0": row, "label": 1} for row in VALUES],
        [({"x": row}, 1) for row in VALUES],
        [(row, "cat") for row in VALUES],
        torch.tensor(VALUES, requires_grad=True),
        torch.utils.data.TensorDataset(torch.tensor(VALUES), torch.arange(6)),
        torch.utils.data.DataLoader(list(zip(VALUES, range(6), strict=True)), batch_size=4),
        refilled(),
    ],
)
def test_python_data_in_any_form(data):
    assert np.array_equal(read(data), VALUES)


def test_array_files_in_any_form(tmp_path):
    np.save(tmp_path / "a.npy", VALUES[0])
    np.save(tmp_path / "b.npy", np.asfortranarray(VALUES[1:3]))
    np.savez(tmp_path / "c.npz", VALUES[3:4].astype(">f8"))
    np.savez_compressed(tmp_path / "d.npz", x=VALUES[4:], notes=np.array([None]))
    (tmp_path / "list.txt").write_text("a.npy\nb.npy\nc.npz\nd.npz\n")
    assert np.array_equal(read(tmp_path), VALUES)
    assert np.array_equal(read(tmp_path / "list.txt"), VALUES)


def test_one_sequence_is_not_mistaken_for_many_of_length_one():
    spec = Input(name="x", shape=(1, None, 5), dtype="float32", batch_axis=0)
    assert read(noise(7, 5), [spec]).shape == (1, 7, 5)


def test_a_batch_is_cut_along_each_inputs_own_batch_axis():
    state = Input(name="state", shape=(2, 1, 3), dtype="float32", batch_axis=1)
    states = noise(2, 6, 3)
    samples = list(stream([(VALUES, states)], [IMAGE, state]))
    assert np.array_equal(samples[4].arrays[1], states[:, 4:5])
    assert samples[4].name == "data[0], row 4"


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        ([], [IMAGE], "no samples"),
        (VALUES[:0], [IMAGE], "no samples"),
        (7, [IMAGE], "Give a path or an iterable"),
        ([object()], [IMAGE], r"data\[0\] is a object"),
        ([[[1], [1, 2]]], [IMAGE], "not an array of numbers"),
        (noise(6, 3, 9, 9), [IMAGE], r"\[6, 3, 9, 9\], but the input 'x' takes \[1, 3, 4, 5\]"),
        (noise(6, 4, 5, 3), [IMAGE], "channels come last"),
        ([VALUES[0], VALUES[1] * np.nan], [IMAGE], r"data\[1\] has NaN.*'x'"),
        (VALUES.astype(np.float64) * 1e60, [IMAGE], "infinity"),
        ([[0.5, 1]], [IDS], "'ids' cannot take"),
        ([[2**40, 1]], [IDS], "'ids' cannot take"),
        ([np.zeros((1, 0))], [IDS], r"has the shape \[1, 0\]"),
        ({"x": VALUES, "id": VALUES}, [IMAGE, IDS], r"nothing for the model's inputs \['ids'\]"),
        ({"x": VALUES, "ids": np.ones((5, 2))}, [IMAGE, IDS], "different numbers of samples"),
        ([(VALUES, np.ones((5, 2)))], [IMAGE, IDS], "batches of different sizes"),
        (list(VALUES), [IMAGE, IDS], "has 1 arrays"),
    ],
)
def test_data_that_does_not_fit_is_explained(data, inputs, message):
    with pytest.raises(QuantizeError, match=message):
        read(data, inputs)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickles_are_refused_unopened(tmp_path, save):
    save(tmp_path / "data", np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(QuantizeError, match="pickled"):
        read(tmp_path)
    assert not (tmp_path / "sprung").exists()


def header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue()


def test_a_header_that_promises_terabytes_is_refused_at_once(tmp_path):
    (tmp_path / "a.npy").write_bytes(header((10**12, 3, 4, 5)))
    with pytest.raises(QuantizeError, match=r"a\.npy is truncated"):
        read(tmp_path)


def test_a_sample_past_the_limit_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ids.npy", header((1, 2**25 + 1)) + bytes(2**25 + 1))
    with pytest.raises(QuantizeError, match="the limit is 33,554,432"):
        read(tmp_path, [IDS])


@given(
    array=numpy_st.arrays(
        numpy_st.integer_dtypes(sizes=(8, 16, 32)) | numpy_st.boolean_dtypes(),
        numpy_st.array_shapes(min_dims=2, max_dims=2),
    ),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
    order=st.sampled_from("CF"),
)
def test_whatever_numpy_saves_is_read_back(tmp_path_factory, array, save, order):
    folder = tmp_path_factory.mktemp("saved")
    save(folder / "data", np.asarray(array, order=order))
    assert np.array_equal(read(folder, [IDS]), array)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@given(place=st.floats(0, 1, exclude_max=True), byte=st.none() | st.integers(0, 255))
def test_a_damaged_file_is_named_or_keeps_its_shape(tmp_path_factory, save, place, byte):
    folder = tmp_path_factory.mktemp("damaged")
    save(folder / "data", VALUES[:1])
    (file,) = folder.iterdir()
    data = file.read_bytes()
    at = int(place * len(data))
    file.write_bytes(data[:at] if byte is None else data[:at] + bytes([byte]) + data[at + 1 :])
    try:
        outcome = read(file).shape
    except QuantizeError as error:
        outcome = file.name in str(error)
    assert outcome is True or (byte is not None and outcome == (1, 3, 4, 5))


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_memory_does_not_grow_with_the_number_of_samples(tmp_path, save):
    spec = Input(name="x", shape=(1, 4096), dtype="float32", batch_axis=0)

    def peak(count):
        (tmp_path / str(count)).mkdir()
        save(tmp_path / str(count) / "data", noise(count, 4096))
        tracemalloc.start()
        reservoir = SampleReservoir(SampleStore(tmp_path, 2**27), 64, 2**27)
        seen = sum(1 for _ in reservoir.watching(stream(tmp_path / str(count), [spec])))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert seen == count
        return size

    assert peak(2000) < 1.1 * peak(100)


def test_order_batch_size_and_threads_change_no_byte(classifier, samples, baseline, out):
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        quantize(classifier, iter([samples[:4:-1], samples[4], samples[:4]]), out)
    finally:
        torch.set_num_threads(threads)
    assert contents(out) == contents(baseline)


@pytest.mark.parametrize("colour", [(0, 0, 0), (-2.1, -2.0, -1.8)])
def test_black_arrays_are_an_error(classifier, out, colour):
    with pytest.raises(QuantizeError, match="blank"):
        quantize(classifier, np.broadcast_to(np.reshape(colour, (3, 1, 1)), (4, 3, 16, 16)), out)
    assert not out.exists()


def test_photo_options_are_not_ignored_in_silence(classifier, samples, out):
    with pytest.raises(QuantizeError, match="--mean, --bgr would apply only to photos"):
        quantize(classifier, samples, out, mean=0, bgr=True)


def test_an_error_in_the_users_iterable_reaches_them_unchanged(classifier, samples, out):
    def loader():
        yield from samples
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        quantize(classifier, loader(), out)
