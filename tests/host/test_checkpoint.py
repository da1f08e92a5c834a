import json
import pickle
import re
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.tensors import Weight
from kimectl.checkpoints.loading import load_values
from kimectl.checkpoints.opening import open_checkpoint
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from tests.host.sample_plans import as_lists, sample_plan, sample_tensors, sample_weights, stored_values

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
TENSORS = sample_tensors() | {"position_ids": np.arange(3), "mask": np.ones(3, bool)}


def loaded(path, layer=0):
    return stored_values(sample_weights(layer), load_values(sample_weights(layer), path))


def shard(folder):
    """One shard a tensor; the first three are needed."""
    files = {name: f"model-{at:05}-of-00005.safetensors" for at, name in enumerate(TENSORS, start=1)}
    for name, file in files.items():
        save_file({name: TENSORS[name]}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), encoding="utf-8-sig")
    return [folder / file for file in files.values()]


def raw_file(path, header, content):
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return path


@pytest.mark.parametrize("dtype", DType)
def test_tensors_round_trip(tmp_path, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    tensors = {"odd": np.ones(3, np.uint8), "view": array.T, "empty": array[:0], "scalar": array[1, 1, ...]}
    write_tensors(tmp_path / "t", tensors)
    for name, found in read_tensors(tmp_path / "t").items():
        assert found.dtype == tensors[name].dtype
        np.testing.assert_array_equal(found.astype(float), tensors.pop(name).astype(float), strict=True)
    assert not tensors


def test_the_safetensors_package_reads_what_is_written(tmp_path):
    write_tensors(tmp_path / "t", TENSORS)
    assert as_lists(load_file(tmp_path / "t")) == as_lists(TENSORS)


def test_unaligned_data_and_unknown_types(tmp_path):
    header = {"v": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
    content = np.float32([1, 2, 3]).tobytes()
    assert read_tensors(raw_file(tmp_path / "a", header, content))["v"].tolist() == [1, 2, 3]
    header = {"bias": header["v"], "packed": {"dtype": "F4", "shape": [2], "data_offsets": [12, 13]}}
    weights = sample_weights()
    values = load_values(weights, raw_file(tmp_path / "b", header, content + b"x"), partial=True)
    assert stored_values(weights, values) == {"layers.0.bias": [1, 2, 3]}


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3]},
        {"shape": [-1, -1]},
        {"shape": "1"},
        {"data_offsets": [4, 8]},
        {"shape": [2], "data_offsets": [0, 8]},
    ],
)
def test_a_header_that_does_not_fit_its_file(tmp_path, change):
    header = {"v": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | change}
    with pytest.raises(InputError, match="is damaged"):
        read_tensors(raw_file(tmp_path / "t", header, bytes(4)))


def test_mapped_pages_are_left_alone_or_released(tmp_path):
    def resident_kilobytes():
        mapping = Path("/proc/self/smaps").read_text().partition("large.safetensors")[2]
        return int(re.search(r"Rss: +(\d+)", mapping)[1])

    weight, path = Weight("w", (4096, 1024), DType.F32, "w"), tmp_path / "large.safetensors"
    write_tensors(path, {"w": np.ones(weight.shape, np.float32)})
    values = load_values([weight], path)["w"]
    assert values.rows(0, 4096).all() and resident_kilobytes() == 0
    del values
    stored = open_checkpoint(path).tensors["w"]
    rows = stored.load()[1:]
    assert rows.all() and resident_kilobytes() > 16000
    del rows
    assert resident_kilobytes() < 4000


@pytest.mark.parametrize("save", [write_tensors, lambda path, tensors: np.savez(path, **tensors)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "transpose"), [((300, 500), False), ((300, 500), True), ((3, 100, 500), False)]
)
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16])
def test_any_rows_of_a_large_tensor_are_read_right(tmp_path, save, order, shape, transpose, dtype):
    array = np.random.default_rng(0).standard_normal(shape).astype(np.float32, order=order)
    save(tmp_path / "w.npz", {"w": array})
    wanted = (array.T if transpose else array).astype(dtype.numpy)
    weight = Weight("w", wanted.shape, dtype, "w", transpose)
    values = load_values([weight], tmp_path / "w.npz")["w"]
    for start, stop in (0, 300), (0, 1), (97, 203):
        np.testing.assert_array_equal(values.rows(start, stop), wanted.reshape(weight.rows, -1)[start:stop])


def test_one_file_and_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    save_file(sample_tensors(seed=1), tmp_path / "model.fp16.safetensors")
    (tmp_path / "pytorch_model.bin").write_text(POINTER)
    assert loaded(tmp_path / "model.safetensors") == loaded(tmp_path) == as_lists(sample_tensors())
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="name one"):
        loaded(tmp_path)


def test_shards_with_and_without_their_index(tmp_path):
    files = shard(tmp_path)
    assert loaded(tmp_path) == loaded(tmp_path / INDEX) == as_lists(sample_tensors())
    (tmp_path / INDEX).unlink()
    assert loaded(tmp_path) == as_lists(sample_tensors())
    files[4].unlink()
    with pytest.raises(InputError, match=r"00005-of-00005\.safetensors is missing"):
        loaded(tmp_path)


def test_only_the_needed_shards_must_be_there(tmp_path):
    files = shard(tmp_path)
    files[4].unlink()
    assert loaded(tmp_path) == as_lists(sample_tensors())
    files[1].write_text(POINTER)
    with pytest.raises(InputError, match=r"00002-of-00005.*git lfs pull"):
        loaded(tmp_path)
    files[1].unlink()
    with pytest.raises(InputError, match=r"00002-of-00005.* is missing; download it"):
        loaded(tmp_path)


def test_a_snapshot_in_the_hub_cache(tmp_path):
    snapshot, blobs = tmp_path / "snapshots/abc", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for at, file in enumerate([*shard(snapshot), snapshot / INDEX]):
        file.rename(blobs / str(at))
        file.symlink_to(f"../../blobs/{at}")
    assert loaded(snapshot) == loaded(snapshot / INDEX) == as_lists(sample_tensors())
    with pytest.raises(InputError, match=r"did you mean .*snapshots/abc"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "a/../../outside.safetensors", "{}/outside.safetensors"]
)
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (tmp_path / "model/a").mkdir(parents=True)
    (tmp_path / "model" / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(TENSORS, name.format(tmp_path))})
    )
    with pytest.raises(InputError, match="outside its folder"):
        loaded(tmp_path / "model")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", DType.BF16.numpy])
def test_npz(tmp_path, save, dtype):
    tensors = {name: np.asfortranarray(array.astype(dtype)) for name, array in sample_tensors().items()}
    save(tmp_path / "w.npz", notes=np.array([{}]), **tensors)
    assert loaded(tmp_path / "w.npz") == as_lists(sample_tensors())


def test_an_npz_keeps_only_a_few_of_its_members_in_memory(tmp_path):
    weights = [Weight(f"w{index}", (512, 512), DType.F32, f"w{index}", False) for index in range(24)]
    np.savez(
        tmp_path / "w.npz", **{each.name: np.full(each.shape, i, "f4") for i, each in enumerate(weights)}
    )
    tracemalloc.start()
    try:
        values = load_values(weights, tmp_path / "w.npz")
        assert [values[each.name].rows(511, 512)[0, 0] for each in weights] == list(range(24))
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_right(tmp_path, save):
    save(tmp_path / "w.npz", **sample_tensors())
    content, refused = (tmp_path / "w.npz").read_bytes(), 0
    for at in range(len(content)):
        (tmp_path / "w.npz").write_bytes(
            content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]
        )
        try:
            assert loaded(tmp_path / "w.npz") == as_lists(sample_tensors())
        except InputError:
            refused += 1
    assert refused > len(content) / 2


def test_an_earlier_save_is_not_taken_for_the_latest(tmp_path):
    shard(tmp_path)
    save_file(sample_tensors(seed=1), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"earlier save; name one of model.safetensors, {INDEX}"):
        loaded(tmp_path)
    assert loaded(tmp_path / INDEX) == as_lists(sample_tensors())
    (tmp_path / INDEX).unlink()
    with pytest.raises(InputError, match=r"name one of model\.safetensors, model-00001"):
        loaded(tmp_path)
    # An index may have that file as its only shard.
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(sample_tensors(), "model.safetensors")})
    )
    assert loaded(tmp_path) == as_lists(sample_tensors(seed=1))


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"])
def test_an_adapter_beside_its_base_is_refused(tmp_path, file):
    save_file(TENSORS, tmp_path / "model.safetensors")
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=rf"LoRA .*\({file}\).*--lora"):
        loaded(tmp_path)
    assert loaded(tmp_path / "model.safetensors") == as_lists(sample_tensors())


def test_a_plan_gives_its_weights_to_its_own_layer_alone(tmp_path):
    sample_plan().save(tmp_path / "a.kime")
    assert loaded(tmp_path / "a.kime") == as_lists(sample_tensors())
    with pytest.raises(InputError, match=r"lacks 2 of 3.*\n.*'layers.3.w'.*under 'layers.' there is '0'"):
        loaded(tmp_path / "a.kime", layer=3)
    # A spec with no `from:` names no layer, on either side.
    plain = tuple(replace(weight, source=weight.name) for weight in sample_weights())
    values = load_values(plain, tmp_path / "a.kime")
    replace(sample_plan(), weights=plain, values=values).save(tmp_path / "plain.kime")
    assert loaded(tmp_path / "plain.kime", layer=3) == as_lists(sample_tensors(layer=3))
    sample_plan(stripped=True).save(tmp_path / "a.kime", strip=True)
    with pytest.raises(InputError, match="stripped plan"):
        loaded(tmp_path / "a.kime")


def test_files_that_are_no_checkpoint_say_what_to_do(tmp_path):
    (tmp_path / "old.pt").write_bytes(pickle.dumps({}, protocol=2))
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("pytorch_model/data.pkl", pickle.dumps({}))
    (tmp_path / "bin.index.json").write_text(json.dumps({"weight_map": {"w": "pytorch_model.bin"}}))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(20))
    for name in ("old.pt", "pytorch_model.bin", "bin.index.json", "."):
        with pytest.raises(InputError, match=r"pickle checkpoint.*save_file"):
            loaded(tmp_path / name)
    for name, message in {"config.json": "not an index of shards", "model.gguf": "it is a GGUF file"}.items():
        with pytest.raises(InputError, match=message):
            loaded(tmp_path / name)
