import multiprocessing
import signal
import sys

import psutil
import pytest
import yaml

from avalanche_sd import InputError, SpaceDecoupling
from avalanche_sd.experiments.config import documents, yaml_text
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.methods import GPMMethod

TEXT = "extends: digits/gpm\n# café\ntrain:\n  lr: 1e-2\n  epochs: 3\n"


def load(name, *overrides):
    return Config(**documents.load(str(name), overrides))


def test_later_parents_then_the_file_then_overrides_win(tmp_path):
    (tmp_path / "part.yaml").write_text("train: {lr: 0.3, epochs: 7, batch_size: 9}")
    (tmp_path / "mine.yaml").write_text("extends: [digits/gpm, part.yaml]\ntrain: {epochs: 8}")
    config = load(tmp_path / "mine.yaml", "train.batch_size=10", "method.samples=null")
    assert (config.train.lr, config.train.epochs, config.train.batch_size) == (0.3, 8, 10)
    assert (config.method.name, config.method.samples) == ("gpm", None)


def test_decoupling_is_a_switch_or_a_section():
    assert load("digits/gpm", "method.decoupling=true") == load("digits/gpm-sd")
    assert load("digits/gpm-sd", "method.decoupling=false") == load("digits/gpm")
    config = load("digits/gpm-sd", "method.decoupling.plasticity_zeta=1e-4")
    assert config.method.decoupling == SpaceDecoupling(plasticity_zeta=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        f"---\n{TEXT}---\n".encode(),
    ],
)
def test_a_config_means_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert load(tmp_path / "mine.yaml") == load("digits/gpm", "train.lr=0.01", "train.epochs=3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one set of keys"),
        ("- digits/gpm", "one set of keys"),
        ("extends: digits/gpm\n\tseed: 1", "not valid YAML at line 2"),
        ("extends: digits/gpm\nseed: 1\nseed: 2", "line 3: each key should .* appear once"),
        ("a: &a {b: 1}\nc: {<<: *a, d: 1, d: 2}", "line 2: each key should .* appear once"),
        ("[a, b]: 1", "each key should be a single name"),
        ("seed: !!bool maybe", "not valid YAML"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: [[digits/gpm]]", "extends should be a preset, a file, or a list"),
        ("extends: digits/gmp", "Did you mean 'digits/gpm'"),
        ("extend: digits/gpm", "Did you mean 'extends'"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("extends: digits/gpm\nversion: 3", "Upgrade"),
        ("seed: 1", "benchmark: is required"),
    ],
)
def test_a_bad_file_is_explained(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "mine.yaml")


def chain_of_aliases(length):
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(length))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "x" * 300_000, "larger than 256 kB"),
        ("a: " + "[" * 600, "nests too deeply"),
        ("a: &a [*a]", "contains itself"),
        ("train: &a {lr: *a}", "contains itself"),
        ("a: &a !!pairs [b: *a]", "contains itself"),
        (chain_of_aliases(200), "nests too deeply"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_that_is_too_large_or_too_deep_is_refused(text, message, tmp_path):
    (tmp_path / "big.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        documents.load(str(tmp_path / "big.yaml"))


def test_a_config_may_have_many_values_levels_and_parents(tmp_path):
    arguments = f"{{wide: [{'1,' * 2000}], deep: {'[' * 50}{']' * 50}}}"
    text = f"extends: [{'digits/naive, ' * 101}]\nmodel: {{name: a.B, arguments: {arguments}}}"
    (tmp_path / "big.yaml").write_text(text)
    assert len(load(tmp_path / "big.yaml").model.arguments["wide"]) == 2000


def doubling(first, later):
    lines = [f"a{n + 1}: &a{n + 1} {later.replace('*', f'*a{n}')}" for n in range(40)]
    return "\n".join([f"a0: &a0 {first}", *lines])


def load_capped(file):
    """Exit with 0 if the file is refused within 2 seconds of processor time and 100 MB."""
    import resource

    room = psutil.Process().memory_info().vms + 100_000_000
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    signal.setitimer(signal.ITIMER_VIRTUAL, 2)
    with pytest.raises(InputError, match="larger than 256 kB"):
        documents.load(str(file))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_config_that_expands_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    files = {
        "lists": doubling("[1, 1]", "[*, *]"),
        "sections": doubling("{b: 1}", "{b: *, c: *}"),
        "merges": doubling("{b: 1}", "{<<: [*, *]}"),
        "text": f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]",
        "each_within_the_limit": f"extends: [{'large, ' * 100}]",
        "parents0": "extends: [parents1, parents1]",
    }
    parts = {f"parents{n}": f"extends: [parents{n + 1}, parents{n + 1}]" for n in range(1, 40)}
    parts |= {"parents40": "seed: 1", "large": f"a: &a {'x' * 1000}\nb: [{'*a, ' * 200}]"}
    for name, text in (files | parts).items():
        (tmp_path / name).write_text(text)
    for name in files:
        child = multiprocessing.get_context("fork").Process(
            None, load_capped, args=[tmp_path / name]
        )
        child.start()
        child.join()
        assert child.exitcode == 0, name


def test_aliases_and_merges_within_the_limit_are_read(tmp_path):
    text = "extends: digits/gpm\nmodel: {name: a.B, arguments: {a: &a {0: 1}, b: {<<: *a, c: *a}}}"
    (tmp_path / "mine.yaml").write_text(text)
    assert load(tmp_path / "mine.yaml").model.arguments["b"] == {"0": 1, "c": {"0": 1}}


def test_very_many_mistakes_get_a_short_message():
    with pytest.raises(InputError) as raised:
        load("digits/gpm", *(f"key{number}=1" for number in range(100)))
    assert len(str(raised.value).splitlines()) == 20


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-6", 1e-6), ("1E3", 1000.0), ("-2.5e4", -25000.0), ("1e", "1e"), ("e5", "e5")],
        *[("no", False), ("On", True), ("y", "y"), ("10_1e-3", "10_1e-3"), ("0o17", "0o17")],
    ],
)
def test_a_word_means_what_it_did_in_stored_configs_and_stays_text_in_quotes(text, value):
    assert repr(documents.parse_override(f"key={text}")[1]) == repr(value)
    assert documents.parse_override(f"key='{text}'")[1] == text
    written = yaml_text.dump({"a": [text, value]})
    assert yaml_text.parse(written, "a test") == [{"a": [text, value]}]
    assert yaml.safe_load(written) == {"a": [text, value]}  # as other tools read a run.yaml


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        ("1", ("1",)),
        ("[3, fc1]", ("3", "fc1")),
        ("1.10", ("1.10",)),
        ("[0.0, 2.*]", ("0.0", "2.*")),
    ],
)
@pytest.mark.parametrize("key", ["include", "exclude", "adapt"])
def test_a_number_names_a_layer_as_it_is_written(key, text, layers, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"extends: digits/inflora\nmethod: {{{key}: {text}}}")
    assert getattr(load(tmp_path / "mine.yaml").method, key) == layers
    assert getattr(load("digits/inflora", f"method.{key}={text}").method, key) == layers


def test_a_number_names_a_head_and_a_layer_in_python_too():
    assert load("digits/gpm", "classifier.head=3").classifier.head == "3"
    assert GPMMethod(include=1, exclude=[3]) == GPMMethod(include=["1"], exclude=["3"])
