"""A tag chooses one GGUF model of a repository or a folder, and only its files are downloaded."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.storage.gguf import naming
from tokenloom.storage.identity import find_again, pin
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.workers.startup.agreement import _on_this_host

from gguf_files import write_with_tokenizer
from mock_hub import NAME, serving_hub
from toys import byte_tokenizer
from versions import change_a_byte

SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
SPLIT = [f"F16/Tiny-F16-0000{number}-of-00002.gguf" for number in (1, 2)]
PUBLISHED = [
    *("M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M.Q4_0.gguf", "M-Q4_0_4_4.gguf", "M-bf16.GGUF"),
    *("m-q8_0.gguf", "m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf", "A-Q6_K.gguf", "B-Q6_K.gguf"),
    *(*SPLIT[::-1], "mmproj-M-F16.gguf", "imatrix_M.gguf", "README.md"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder of three models, each of which has its tag as its chat template."""
    (folder := tmp_path_factory.mktemp("published")).joinpath("F16").mkdir()
    for tag in "Q4_0", "Q8_0":
        write_with_tokenizer(folder / f"Tiny-{tag}.gguf", template=tag, types=[tag], **SMALL)
    write_with_tokenizer(folder / "F16/Tiny-F16.gguf", template="F16", types=["F16"], max_tensors=6, **SMALL)
    (folder / "mmproj-Tiny-F16.gguf").write_bytes(b"a vision tower")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch, folder):
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit(folder)
        yield hub


def load(name, revision=None):
    """Opens a model and its tokenizer, and returns its chat template and its commit."""
    identity = Checkpoint(pin(name, revision, lambda _: None)).identity
    return Tokenizer.load(identity).tokenizer.chat_template, identity.commit


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        *[("q4_k_m", "M-Q4_K_M.gguf"), ("Q4_K", "M-Q4_K.gguf"), ("Q4_0", "M.Q4_0.gguf"), ("Q8_0", "m-q8_0.gguf")],
        *[("Q4_K_XL", "M-UD-Q4_K_XL.gguf"), ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"), ("BF16", "M-bf16.GGUF")],
        *[("F16", SPLIT[0]), ("B-Q6_K.gguf", "B-Q6_K.gguf")],
    ],
)
def test_a_tag_means_whole_words_of_a_name(tag, file):
    assert naming.choose(NAME, PUBLISHED, tag) == file


def test_every_choice_that_an_error_lists_means_a_model_of_its_own():
    with pytest.raises(tl.ModelError, match=r"several GGUF models with the tag 'Q6_K'.*: A-Q6_K.gguf, B-Q6_K.gguf$"):
        naming.choose(NAME, PUBLISHED, "Q6_K")
    for tag in None, "Q5_K_M", "":
        with pytest.raises(tl.ModelError, match=f"Name one as {NAME}:TAG") as caught:
            naming.choose(NAME, PUBLISHED, tag)
        choices = str(caught.value).rpartition(": ")[2].split(", ")
        assert len({naming.choose(NAME, PUBLISHED, each) for each in choices}) == len(choices) == 10


def test_only_the_tagged_files_are_downloaded_and_then_no_network_is_needed(hub, monkeypatch):
    expected = {"q4_0": ("Q4_0", hub.refs["main"]), "F16": ("F16", hub.refs["main"])}
    assert {tag: load(f"{NAME}:{tag}") for tag in expected} == expected
    assert sorted(hub.downloads) == [*SPLIT, "Tiny-Q4_0.gguf"]
    hub.go_down()
    assert {tag: load(f"{NAME}:{tag}") for tag in expected} == expected and hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer.load(f"{NAME}:F16").tokenizer.chat_template == "F16"
    with pytest.raises(tl.ModelError, match="the hub did not give"):
        load(f"{NAME}:Q8_0")


@pytest.mark.parametrize("files", [{}, {"config.json": b'{"model_type": "llama"}'}])
def test_a_repository_without_a_tag_lists_its_models_or_gives_its_only_one(hub, folder, tmp_path, files):
    hub.commit(folder, **files)
    for name in NAME, f"{NAME}:Q6_K":
        with pytest.raises(tl.ModelError, match="TAG is one of: F16, Q4_0, Q8_0"):
            load(name)
    assert hub.downloads == list(files)
    commit = hub.commit(tmp_path / "nothing", **files, **{"only.gguf": (folder / "Tiny-Q8_0.gguf").read_bytes()})
    assert load(NAME) == ("Q8_0", commit)
    hub.go_down()
    assert load(NAME) == ("Q8_0", commit) and Tokenizer.load(NAME).has_chat_template and hub.requests == []


def test_a_revision_is_obeyed_and_a_cached_model_keeps_its_commit(hub, folder):
    first, swapped = hub.refs["main"], {"Tiny-Q4_0.gguf": (folder / "Tiny-Q8_0.gguf").read_bytes()}
    assert load(f"{NAME}:Q4_0") == ("Q4_0", first)
    second = hub.refs["v2"] = hub.commit(folder, **swapped)
    assert load(f"{NAME}:Q4_0") == ("Q4_0", first) and load(f"{NAME}:Q4_0", "v2") == ("Q8_0", second)
    with pytest.raises(tl.ModelError, match="revision='v3'"):
        load(f"{NAME}:Q4_0", "v3")
    assert load(f"{NAME}:F16") == ("F16", second)  # which moves the cache's main branch
    assert load(f"{NAME}:Q8_0", first) == ("Q8_0", first)
    hub.go_down()
    assert load(f"{NAME}:Q8_0") == ("Q8_0", first)


def test_a_file_that_another_program_has_cached_loads_with_no_network(hub):
    path = huggingface_hub.hf_hub_download(NAME, "Tiny-Q4_0.gguf")
    hub.go_down()
    assert load(f"{NAME}:Q4_0") == ("Q4_0", hub.refs["main"]) and load(path) == ("Q4_0", None) and hub.requests == []


def test_a_repository_that_lacks_a_part_or_any_gguf_file_downloads_nothing(hub):
    del hub.commits[hub.refs["main"]][SPLIT[1]]
    with pytest.raises(tl.ModelError, match=f"has no {SPLIT[1]}"):
        load(f"{NAME}:F16")
    hub.commit("nothing", **{"model.safetensors": b"weights"})
    with pytest.raises(tl.ModelError, match="has no GGUF file for the tag 'F16'"):
        load(f"{NAME}:F16")
    assert hub.downloads == []


@pytest.mark.parametrize("find", [find_again, _on_this_host])
def test_a_restart_or_another_host_downloads_the_same_commit(hub, folder, tmp_path, find):
    identity = Checkpoint(f"{NAME}:F16").identity
    hub.commit("nothing")
    shutil.rmtree(tmp_path / "cache")
    assert Checkpoint(find(identity)).identity.commit == identity.commit and sorted(hub.downloads) == sorted(SPLIT * 2)


def test_a_folder_takes_a_tag_too(folder, monkeypatch):
    assert load(f"{folder}:f16") == ("F16", None) and load(str(folder / "F16")) == ("F16", None)
    with pytest.raises(tl.ModelError, match="TAG is one of: F16, Q4_0, Q8_0"):
        load(str(folder))
    monkeypatch.chdir(folder)
    assert [naming.absolute(name) for name in ("F16:F16", "Tiny-Q4_0.gguf", f"{NAME}:F16")] == [
        *(f"{folder}/F16:F16", f"{folder}/Tiny-Q4_0.gguf", f"{NAME}:F16")
    ]


def test_a_folder_that_is_named_as_a_tokenizer_gives_its_own_beside_gguf_files(folder, tmp_path):
    byte_tokenizer().save_pretrained(both := shutil.copytree(folder, tmp_path / "both"))
    assert not Tokenizer.load(str(both)).has_chat_template and Tokenizer.load(f"{both}:F16").has_chat_template


def test_a_file_that_has_changed_is_not_taken_for_the_same_model(folder, tmp_path):
    identity = Checkpoint(shutil.copy(folder / "Tiny-Q4_0.gguf", tmp_path)).identity
    (path := tmp_path / "Tiny-Q4_0.gguf").touch()
    assert find_again(identity).gguf == path.name and Tokenizer.load(identity).has_chat_template
    change_a_byte(path)
    for find in find_again, Tokenizer.load:
        with pytest.raises(tl.ModelError, match=f"{path} has changed"):
            find(identity)
