import pytest

from avalanche_sd import InputError, SpaceDecoupling
from avalanche_sd.experiments.config import documents, yaml_text
from avalanche_sd.experiments.config.schema import Config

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
        ("extends: digits/gpm\nseed: 1\nseed: 2", "line 3: the key 'seed' appears twice"),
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
        ("a: " + "[" * 100_000, "nests too deeply"),
        ("a: &a [*a]", "contains itself"),
        ("train: &a {lr: *a}", "contains itself"),
        ("a: &a !!pairs [b: *a]", "contains itself"),
        (chain_of_aliases(2000), "nests too deeply"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_that_is_too_large_or_too_deep_is_refused(text, message, tmp_path):
    (tmp_path / "big.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        documents.load(str(tmp_path / "big.yaml"))


def test_a_config_may_have_many_values_levels_and_parents(tmp_path):
    arguments = f"{{wide: [{'1,' * 20_000}], deep: {'[' * 50}{']' * 50}}}"
    text = f"extends: [{'digits/naive, ' * 101}]\nmodel: {{name: a.B, arguments: {arguments}}}"
    (tmp_path / "big.yaml").write_text(text)
    assert len(load(tmp_path / "big.yaml").model.arguments["wide"]) == 20_000


def test_exponents_are_numbers_and_quoted_ones_stay_text():
    (document,) = yaml_text.parse("[1e-6, 1E3, -2.5e4, '1e-6', 1e, e5]", "a test")
    assert document == [1e-6, 1000.0, -25000.0, "1e-6", "1e", "e5"]
    assert yaml_text.parse(yaml_text.dump({"a": document}), "a test") == [{"a": document}]
