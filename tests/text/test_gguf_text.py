"""A GGUF file's tokenizer gives the ids of the original, and the file works through every door."""

import importlib.util
import io
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import llguidance
import pytest
import sentencepiece
import transformers
from gguf import TokenType

import tokenloom as tl
from tokenloom.cli.checkup import examine
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.storage.gguf.file import read_metadata
from tokenloom.storage.gguf.tokens import end_tokens
from tokenloom.text.tokenizer import Tokenizer

import llama_file
from gguf_files import write_gguf, write_with_tokenizer
from helpers import DEADLINE_S, DISTILGPT2, SMOL, Engine, run
from servers import serve
from toys import EOS, save_tiny_model
from versions import change_a_byte, guided, stream_across_a_kill

BOOK = Path(llama_file.__file__).with_name("alice.txt").read_text()
TEXTS = [BOOK, "", " ", "  two  spaces ", "\n\n\ttabs\r\n", "It'S 1234567.89, isn't it?", "naïve 日本語 🦙 e\u0301"]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
HAS_QUANTIZER = bool(shutil.which(llama_file.QUANTIZER) or importlib.util.find_spec("llama_cpp"))


def write_vocabulary(path, add, architecture="llama"):
    add(file := gguf.GGUFWriter(path, architecture))
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.close:
        write()
    return Tokenizer.load(str(path))


def add_pieces(file, pieces, **markers):
    """Adds a SentencePiece model as llama.cpp's converter does, and then further tokens with their types."""
    kinds = {"unknown": TokenType.UNKNOWN, "control": TokenType.CONTROL, "byte": TokenType.BYTE}
    ids = list(range(len(pieces)))
    types = [next((kinds[x] for x in kinds if getattr(pieces, f"is_{x}")(i)), TokenType.NORMAL) for i in ids]
    file.add_tokenizer_model("llama")
    file.add_token_list([*pieces.id_to_piece(ids), *markers])
    file.add_token_scores([*pieces.get_score(ids), *[-1000.0] * len(markers)])
    file.add_token_types([*types, *markers.values()])


def train_pieces(adds_space=True):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"remove_extra_whitespaces": False, "add_dummy_prefix": adds_space, "vocab_size": 600, "num_threads": 1}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(BOOK.splitlines()), model_writer=model, **options)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_vocabulary_gives_the_ids_of_sentencepiece(tmp_path, adds_space):
    pieces = train_pieces(adds_space)

    def add(file):
        add_pieces(file, pieces)
        if not adds_space:
            file.add_add_space_prefix(False)

    ours = write_vocabulary(tmp_path / "model.gguf", add)
    for text in TEXTS:
        assert ours.encode(text) == pieces.encode(text, add_bos=True)
        assert ours.decode_prompt(ours.encode_plainly(text)) == text
    for_guides = llguidance.LLTokenizer(ours.to_json(), eos_token=pieces.eos_id())
    assert for_guides.decode_str(pieces.encode(TEXTS[-1])) == " " * adds_space + TEXTS[-1]


@pytest.mark.parametrize("architecture", ["gemma2", "phi3"])
def test_markers_end_tokens_and_templates(tmp_path, architecture):
    pieces, kinds = train_pieces(), [TokenType.CONTROL, *[TokenType.USER_DEFINED] * 3, TokenType.UNUSED]
    markers = dict(zip(["<|user|>", "<end_of_turn>", "<b>", "▁▁▁", "[PAD604]"], kinds, strict=True))

    def add(file):
        add_pieces(file, pieces, **markers)
        file.add_add_space_prefix(False)
        file.add_add_bos_token(False)
        file.add_add_eos_token(True)
        file.add_eot_token_id(600)
        file.add_chat_template([{"name": name, "template": name} for name in ("default", "tool_use")])

    ours = write_vocabulary(path := tmp_path / "model.gguf", add, architecture)
    newline = [] if architecture == "phi3" else [pieces.piece_to_id("<0x0A>")]
    assert ours.encode("   <|user|>\n<b><end_of_turn>")[-4 - len(newline) :] == [600, *newline, 602, 601, 2]
    assert ours.encode("   ") == [603, 2] and ours.decode([600, 603, 602, 601, 604], True) == "   <b>"
    assert ours.tokenizer.chat_template == {"default": "default", "tool_use": "tool_use"}
    assert end_tokens(read_metadata(path), 605) == [2, 600, 601]


def test_googles_gemma_files_mark_neither_their_turns_nor_the_absent_space(tmp_path):
    pieces, markers = train_pieces(False), dict.fromkeys(["<start_of_turn>", "<end_of_turn>"], TokenType.NORMAL)
    ours = write_vocabulary(path := tmp_path / "model.gguf", lambda file: add_pieces(file, pieces, **markers), "gemma3")
    assert ours.encode("<start_of_turn>Alice said<end_of_turn>") == [1, 600, *pieces.encode("Alice said"), 601]
    assert {600, 601} <= ours.special_ids and end_tokens(read_metadata(path), 602) == [2, 601]


@pytest.mark.parametrize("role", ["pad", "unk"])
def test_an_ordinary_token_stays_ordinary_though_it_has_a_role(tmp_path, role):
    pieces = train_pieces()

    def add(file):
        add_pieces(file, pieces)
        getattr(file, f"add_{role}_token_id")(pieces.piece_to_id("e"))

    ours, text = write_vocabulary(tmp_path / "model.gguf", add), "the little e, qe"
    assert ours.encode_plainly(text) == pieces.encode(text) and ours.decode(pieces.encode(text), True).strip() == text


@pytest.mark.slow
@pytest.mark.parametrize(("model", "splitting"), [(SMOL, "smollm"), (DISTILGPT2, "gpt-2")])
def test_a_byte_level_vocabulary_gives_the_ids_of_the_original(tmp_path, model, splitting):
    theirs = Tokenizer.load(model)
    size = len(theirs.tokenizer) + 5
    ours = write_vocabulary(
        tmp_path / "model.gguf", lambda x: llama_file.add_vocabulary(x, theirs.tokenizer, size, splitting)
    )
    for text in *TEXTS, "a<|endoftext|> b<|im_end|>\n":
        assert ours.spans(text) == theirs.spans(text) and ours.decode_prompt(ours.encode(text)) == theirs.decode_prompt(
            theirs.encode(text)
        )
    assert ours.special_ids == theirs.special_ids and len(ours.tokenizer) == len(theirs.tokenizer)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_QUANTIZER, reason="needs llama.cpp's llama-quantize on the PATH, or llama-cpp-python")
def test_smollm2_in_llama_cpps_q4_k_m_chats(tmp_path):
    llama_file.convert(SMOL, "Q4_K_M", path := str(tmp_path / "model.gguf"))
    assert {each.format.name for each in Checkpoint(path).encoded.values()} == {"uint4", "uint5", "uint6", "uint8"}
    with tl.LLM(path) as llm:
        result = llm.chat(CHAT, tl.SamplingParams(max_tokens=100, temperature=0))
    original = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert result.prompt_token_ids == original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert result.outputs[0].text.startswith("The capital of France is Paris")
    assert result.outputs[0].finish_reason == "stop"


@pytest.fixture
def path(tmp_path):
    write_with_tokenizer(path := tmp_path / "tiny-Q4_K_M.gguf")
    return path


@pytest.mark.slow
def test_the_text_api_guides_and_restarts(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with tl.LLM(path.name, draft_model=path.name) as llm:
        monkeypatch.chdir("/")
        executor, result = llm.executor, llm.chat(CHAT, tl.SamplingParams(max_tokens=2))
        assert executor.model_info.name == str(path) and executor.model_info.eos_token_ids == [EOS]
        assert llm.codec.decode_prompt(result.prompt_token_ids) == "user: What is the capital of France?</s>"
        assert set(llm.codec.decode(run(executor, guided()).output_token_ids[0], True)) == {"a"}
        assert stream_across_a_kill(executor, path.touch, end_id=-1) == stream_across_a_kill(executor, end_id=-1)
        assert f"{path} has changed" in stream_across_a_kill(executor, lambda: change_a_byte(path), end_id=-1)


def test_a_file_drafts_for_a_folder_and_the_other_way_round(path, tmp_path):
    save_tiny_model(folder := tmp_path / "original")
    for model, draft in (folder, path), (path, folder):
        assert Engine(model, draft_model=draft).runner.limits.identity.draft.name == str(draft)
    write_with_tokenizer(path, lambda file: file.add_token_list([*map(str, range(EOS + 4))]))
    with pytest.raises(tl.ModelError, match=r"it needs the tokenizer of .* but token 0 is '0', not '!'"):
        Engine(folder, draft_model=path)


@pytest.mark.slow
def test_the_server_goes_by_the_name_that_it_was_given(path):
    with serve(name := f"{path.parent}:Q4_K_M") as server:
        assert [each["id"] for each in server.wait_until_ready().get("/v1/models").json()["data"]] == [name]
        reply = server.post("/v1/chat/completions", {"model": name, "messages": CHAT, "max_tokens": 3}).json()
        assert reply["model"] == name and reply["usage"]["prompt_tokens"] == len(f"user: {CHAT[0]['content']}") + 1


@pytest.mark.slow
def test_the_command_generates_without_importing_torch(path):
    program = "import sys; from tokenloom.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "generate", path, "Hello", "--max-tokens", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "gemma 3"])
def test_the_checkup_compares_a_file_with_transformers(tmp_path, name):
    write_gguf(path := tmp_path / "model.gguf", name)
    assert examine(str(path), tl.ExecutorConfig()).has_passed
