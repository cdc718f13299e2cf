"""Which files a model's name stands for."""

import fnmatch
from types import SimpleNamespace

import pytest

from fusewright.errors import InputError
from fusewright.llm import locations
from fusewright.llm.locations import find_model

SPLIT = [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
FILES = ["m-BF16.gguf", "m-F16.gguf", "m.Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf", *SPLIT]
CHOICES = {
    ":Q4_K_M": ["m.Q4_K_M.gguf"],
    ":f16": ["m-F16.gguf"],
    ":m-Q4_K_S.gguf": ["m-Q4_K_S.gguf"],
    ":Q6_K": SPLIT,
    f":{SPLIT[1]}": SPLIT,
}


def touch(folder, names):
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for huggingface_hub. Its repository has a config.json too, as many do."""

    def download(name, allow_patterns, ignore_patterns):
        wanted = {x for each in allow_patterns for x in fnmatch.filter(library.files, each)}
        return touch(tmp_path, wanted - {*fnmatch.filter(wanted, ignore_patterns or "")})

    library = SimpleNamespace(snapshot_download=download, files=["config.json", *FILES])
    library.list_repo_files = lambda name: library.files
    monkeypatch.setattr(locations, "extra", lambda name: library)
    return library


@pytest.mark.parametrize(
    ("ending", "files"),
    [*CHOICES.items(), ("", ["m.Q4_K_M.gguf"]), ("/m-F16.gguf", ["m-F16.gguf"])],
)
def test_only_the_chosen_files_of_a_repository_are_fetched(hub, tmp_path, ending, files):
    assert find_model(f"owner/model{ending}") == tmp_path / files[0]
    assert sorted(tmp_path.rglob("*.gguf")) == [tmp_path / each for each in files]
    del hub.list_repo_files  # offline
    assert find_model(f"owner/model{ending}") == tmp_path / files[0]


def test_a_repository_s_checkpoint_comes_before_its_gguf_files(hub, tmp_path):
    hub.files.append("model.safetensors")
    assert find_model("owner/model") == tmp_path == find_model(tmp_path)
    assert not list(tmp_path.rglob("*.gguf"))
    assert find_model("owner/model:BF16") == tmp_path / "m-BF16.gguf"


@pytest.mark.parametrize(("ending", "files"), CHOICES.items())
def test_a_folder_s_files_are_chosen_in_the_same_way(tmp_path, ending, files):
    assert find_model(f"{touch(tmp_path, FILES)}{ending}") == tmp_path / files[0]


def test_a_file_is_known_by_its_suffix_or_its_first_bytes(tmp_path):
    (blob := tmp_path / "sha256-0").write_bytes(b"GGUF")
    assert find_model(blob) == blob
    assert find_model(touch(tmp_path, ["a.gguf", "b.bin"])) == tmp_path / "a.gguf"
    for name in (tmp_path / "b.bin", str(tmp_path / "absent.gguf"), "models/absent.gguf"):
        with pytest.raises(InputError, match="nor a GGUF file"):
            find_model(name)


def test_a_choice_that_is_not_clear_lists_the_files(tmp_path):
    touch(tmp_path, FILES[:3])
    for ending, problem in {"": "several", ":m": "several", ":Q4_0": "no GGUF file for"}.items():
        with pytest.raises(InputError, match=rf"{problem}.*m-BF16\.gguf, m-F16\.gguf"):
            find_model(f"{tmp_path}{ending}")
