import contextlib
import hashlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from kimectl.base.errors import InputError
from kimectl.plan.file import read_plan
from kimectl.plan.launch import FAULT, Pointer
from kimectl.plan.summary import summarise
from kimectl.spec.load import load_spec
from kimectl.tensorio.safetensors import write_tensors
from tests.host.sample_plans import as_lists, sample_plan, sample_tensors, stored_values


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "modèle 1.kime"
    sample_plan().save(path)
    return path


def rewritten(content, change):
    """The file with its metadata changed and its checksum made good, as docs/plan-format.md describes."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    metadata = header["__metadata__"]
    manifest = json.loads(metadata["manifest"])
    change(metadata, manifest)
    metadata.update(manifest=json.dumps(manifest), kimectl_checksum="0" * 64)
    text = json.dumps(header).encode()
    blank = len(text).to_bytes(8, "little") + text
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1) + content[end:]


def test_round_trip(path):
    plan = read_plan(path)
    assert replace(plan, values={}) == sample_plan(stripped=True)
    assert stored_values(plan.weights, plan.values) == as_lists(sample_tensors())


@pytest.mark.parametrize("kept", [[], ["w"]])
def test_a_plan_may_hold_only_some_values(path, kept):
    plan = sample_plan()
    replace(plan, values={name: plan.values[name] for name in kept}).save(path, strip=not kept)
    assert list(read_plan(path).values) == kept


def test_assets_outlast_saving_and_stripping_and_are_outside_the_key(path):
    assets = {"tokenizer.json": b'{"a": 1}', "labels/é": b""}
    replace(sample_plan(), assets=assets).save(path)
    assert read_plan(path).key == sample_plan().key
    read_plan(path).save(path, strip=True)
    assert read_plan(path).assets == assets
    path.write_bytes(path.read_bytes().replace(b'{"a": 1}', b'{"a": 2}'))
    with pytest.raises(InputError, match=r"'assets/tokenizer\.json' fails its checksum"):
        read_plan(path)


def test_layers_and_buckets_share_their_launches_descriptions(path):
    plan = sample_plan(stripped=True)
    program = plan.programs[0]
    first = program.buckets[0].steps[0]
    launch = replace(first.launch, arguments=(*first.launch.arguments, Pointer(FAULT), Pointer("x", 32)))
    steps = tuple(
        replace(first, line=f"layer.{n}.y", launch=launch.renamed({"x": f"h{n}", "y": f"h{n + 1}"}))
        for n in range(100)
    )
    buckets = tuple(replace(program.buckets[0], dims={"tokens": n + 1}, steps=steps) for n in range(8))
    plan = replace(plan, programs=(replace(program, buckets=buckets),))
    plan.save(path, strip=True)
    assert read_plan(path) == plan
    assert path.read_bytes().count(b"TensorMap") == 1
    assert path.stat().st_size < 16_000


def test_a_kernel_from_a_file_behaves_as_any_other(path):
    read, built = (plan.programs[0].kernels[0] for plan in (read_plan(path), sample_plan()))
    assert pickle.loads(pickle.dumps(read)) in {built}
    assert replace(read, ptx="other") == replace(built, ptx="other") != read


def test_the_safetensors_package_opens_it(path):
    with safe_open(path, "np") as file:
        assert file.metadata()["kimectl_format"] == "2"
        assert file.get_tensor("weights/bias").tolist() == sample_tensors()["layers.0.bias"].tolist()
        assert file.get_slice("weights/w").get_shape() == [3, 5]
        assert file.get_tensor("kernels/sm_80/gemm/cubin").tobytes() == b"\x7fELFgemm"


def test_saving_over_the_mapped_file_gives_the_same_bytes(path):
    before, plan = path.read_bytes(), read_plan(path)
    plan.save(path)
    plan.save(path)
    assert path.read_bytes() == before


def test_a_flip_in_any_byte_and_any_truncation_is_refused(path):
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for index, byte in enumerate(content):
            file.seek(index)
            file.write(bytes([byte ^ 1 << index % 8]))
            with pytest.raises(InputError, match=r"damaged|plan format"):
                read_plan(path)
            file.seek(index)
            file.write(bytes([byte]))
        read_plan(path)
        for size in range(len(content) - 1, -1, -7):
            file.truncate(size)
            with pytest.raises(InputError):
                read_plan(path)


@pytest.mark.parametrize("tail", [b"\0", b" ", b"\n"])
def test_an_appended_byte_is_refused(path, tail):
    path.write_bytes(path.read_bytes() + tail)
    with pytest.raises(InputError, match="bytes past its end"):
        read_plan(path)


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 2**70, 0.5, "", "w", "+", "gemm", "Pointer"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "name"]), inner),
    max_leaves=4,
)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.randoms(use_true_random=True), JUNK, st.booleans())
def test_any_manifest_gives_a_usable_plan_or_an_input_error(tmp_path_factory, random, junk, remove):
    def change(metadata, manifest):
        node, key = random.choice(list(places(manifest)))
        node.pop(key) if remove else node.__setitem__(key, junk)

    path = tmp_path_factory.getbasetemp() / "fuzzed.kime"
    sample_plan().save(path)
    path.write_bytes(rewritten(path.read_bytes(), change))
    with contextlib.suppress(InputError):
        assert summarise(read_plan(path))["format"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _: metadata.update(kimectl_format="3"), "format 3, newer .* upgrade kimectl"),
        (lambda metadata, _: metadata.update(kimectl_format="x"), "damaged: its format"),
        (lambda _, manifest: manifest["plan"].update(new=1), "'new' is unknown"),
        (lambda _, manifest: manifest["plan"]["weights"][1].update(shape=[5, 3]), "fits none of its weights"),
        (
            lambda _, manifest: manifest["plan"]["programs"][0]["launches"][0].update(kernel="gone"),
            "names the kernel 'gone'",
        ),
        (lambda _, manifest: manifest["plan"]["programs"][0]["names"][0].pop(), "a name that it lacks"),
        (lambda _, manifest: manifest["plan"]["programs"][0]["steps"].pop(), "refers to a description"),
    ],
)
def test_a_wrong_manifest_with_a_good_checksum_is_refused(path, change, message):
    path.write_bytes(rewritten(path.read_bytes(), change))
    with pytest.raises(InputError, match=message):
        read_plan(path)


def test_other_files_are_called_what_they_are(tmp_path):
    write_tensors(tmp_path / "model.safetensors", sample_tensors())
    (tmp_path / "spec.yaml").write_text("inputs: {x: [1]}\n")
    (tmp_path / "pointer.kime").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    (tmp_path / "empty.kime").touch()
    for name, message in {
        "model.safetensors": "not a plan: it is a safetensors checkpoint",
        "spec.yaml": "YAML spec; `kimectl compile`",
        "pointer.kime": "git lfs pull",
        "empty.kime": "is empty",
        "absent.kime": "No such file",
        ".": "is a folder",
    }.items():
        with pytest.raises(InputError, match=message):
            read_plan(tmp_path / name)


def test_a_plan_replaces_only_a_plan(path, tmp_path):
    write_tensors(tmp_path / "model.safetensors", sample_tensors())
    (tmp_path / "notes.kime").write_text("precious")
    (tmp_path / "link.kime").symlink_to("model.safetensors")
    for name in ("model.safetensors", "notes.kime", "link.kime"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=f"cannot write a plan over .*{name}: it is .* would be lost"):
            sample_plan().save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    whole = path.read_bytes()
    for damaged in (whole[:-9], b""):
        path.write_bytes(damaged)
        sample_plan().save(path)
        assert path.read_bytes() == whole


def test_a_plan_too_large_to_read_back_is_not_written(path):
    plan, before = sample_plan(), path.read_bytes()
    program = plan.programs[0]
    # All different, and each as long as a product's launch.
    steps = [replace(program.buckets[0].steps[0], choice=f"{n:2100}") for n in range(48_000)]
    buckets = tuple(
        replace(program.buckets[0], dims={"tokens": n + 1}, steps=tuple(steps[n::40])) for n in range(40)
    )
    with pytest.raises(InputError, match=r"with 48,000 launches, its header would take .* use fewer lines"):
        replace(plan, programs=(replace(program, buckets=buckets),)).save(path)
    assert path.read_bytes() == before


def test_a_spec_that_no_plan_could_hold_is_refused_before_it_is_compiled(write_spec):
    ops = {f"h{index + 1}": f"relu(h{index})" for index in range(1100)}
    with pytest.raises(InputError, match="1,100 lines in 256 buckets"):
        load_spec(write_spec(dims={"n": list(range(1, 257))}, inputs={"h0": ["n"]}, ops=ops))


@pytest.mark.parametrize(("action", "status"), [("SIG_IGN", 4), ("SIG_DFL", -25)])
def test_a_full_disk_or_a_kill_leaves_the_old_plan(path, action, status):
    """Past the size limit a write fails, or, unless its signal is ignored, kills the process."""
    before = path.read_bytes()
    script = (
        f"import resource, signal; signal.signal(signal.SIGXFSZ, signal.{action});"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) - 400},) * 2);"
        "from kimectl.cli import main; main()"
    )
    write_tensors(path.with_name("new.safetensors"), sample_tensors(seed=1))
    arguments = ["refit", path, "--weights", path.with_name("new.safetensors")]
    assert subprocess.run([sys.executable, "-B", "-c", script, *arguments]).returncode == status
    assert path.read_bytes() == before


def test_the_key_leaves_out_values_and_checkpoint_names(path):
    plan = sample_plan()
    assert plan.key == sample_plan(stripped=True, layer=7).key == read_plan(path).key
    short = {name: entry["shape"] for name, entry in plan.spec["weights"].items()}
    assert replace(plan, spec=plan.spec | {"weights": short}).key == plan.key


def test_the_key_leaves_out_the_checkpoint_names_of_repeated_blocks():
    def key(source):
        inner = {"repeat": 2, "weights": {"w": {"shape": [3], "from": source}}, "ops": {"x": "x * w"}}
        return replace(sample_plan(), spec={"ops": {"stage": {"repeat": 2, "ops": {"layer": inner}}}}).key

    assert key("bert.{layer}.w") == key("{layer}.w")


def test_the_key_follows_code_shapes_and_lines():
    plan = sample_plan()
    program, *others = plan.programs
    kernels = (replace(program.kernels[0], cubin=b"other"), program.kernels[1])
    changed = [
        replace(plan, programs=(replace(program, kernels=kernels), *others)),
        replace(plan, weights=(replace(plan.weights[0], shape=(1,)), *plan.weights[1:])),
        replace(plan, spec=plan.spec | {"ops": {"y": "linear(x, w)"}}),
    ]
    assert len({each.key for each in [plan, *changed]}) == 4


def test_a_stripped_plan_replaces_a_full_one_only_when_that_is_meant(path):
    with pytest.raises(InputError, match="strip=True"):
        sample_plan(stripped=True).save(path)
    assert not read_plan(path).missing
    sample_plan().save(path, strip=True)
    assert not read_plan(path).values
