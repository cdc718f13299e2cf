"""The file is whole or refused, and is written whole or not at all."""

import json
import os
import struct
import typing
import zlib

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.core.index import Atom
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontend.steps import Stage
from fusewright.session.saved import compiled, container
from fusewright.tools.cli.commands import application
from tests.saved.saved_models import FEEDS, MATRIX, Y, layer


def test_the_layout_is_as_documented(saved):
    data = saved.read_bytes()
    magic, version, checksum, length, checked = struct.unpack_from("<8sIIQQ", data)
    assert (magic, version, checksum) == (b"\x89FWPROG\n", 2, zlib.crc32(data[:12]))
    assert data[checked:] == struct.pack("<I", zlib.crc32(data[:checked]))
    manifest, first = json.loads(data[32 : 32 + length]), -(-(32 + length) // 64) * 64
    assert all(start % 64 == 0 for start, _ in manifest["blocks"])
    blocks = [data[first + start :][:size] for start, size in manifest["blocks"]]
    model = onnx.ModelProto.FromString(zlib.decompress(blocks[manifest["model"]]))
    (matrix,) = (each for each in model.graph.initializer if each.name == "matrix")
    assert blocks[manifest["weights"][matrix.external_data[0].value]] == MATRIX.tobytes()


def test_a_flipped_bit_is_caught_anywhere(path, monkeypatch):
    monkeypatch.setattr(container, "_PIECE_BYTES", 128)
    container.write(path, {"key": 1}, [np.arange(n, dtype=np.uint8) for n in (70, 0, 3)])
    manifest, blocks = container.read(path)
    assert (manifest, [each.size for each in blocks]) == ({"key": 1}, [70, 0, 3])
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        with pytest.raises(ModelError, match="damaged"):
            fw.load(path)


@pytest.mark.parametrize("size", [0, 5, 31, 32, 900, -1])
def test_a_file_that_is_cut_short_is_refused_with_its_size(size, saved):
    saved.write_bytes(data := saved.read_bytes()[:size])
    with pytest.raises(ModelError, match=f"model.fw is cut short.* {len(data):,} bytes"):
        fw.load(saved)


def test_a_newer_format_asks_for_an_upgrade(program, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 99)
        program.save(path)
    with pytest.raises(UnsupportedError, match=r"format version 99.*upgrade Fusewright"):
        fw.load(path)


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    onnx.save(layer(), tmp_path / "layer.onnx")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    cases = {"layer.onnx": "with `compile`", "pointer": "git lfs pull", "absent": "No such file"}
    for name, words in (cases | {".": "not a regular file"}).items():
        with pytest.raises(ModelError, match=words):
            fw.load(tmp_path / name)
    with pytest.raises(InputError, match="named by a path"):
        fw.load(layer())
    with pytest.raises(InputError, match="open it with `load`"):
        fw.compile(saved)


def test_the_table_has_every_type_that_its_records_hold():
    def named(hint):
        return {hint}.union(*map(named, typing.get_args(hint)))

    known = set(compiled._TYPES.values())
    hints = (hint for each in known for hint in typing.get_type_hints(each).values())
    held = {each for hint in hints for each in named(hint) if isinstance(each, type)}
    ours = {each for each in held if each.__module__.startswith("fusewright")}
    assert ours - known == {Atom, Stage}  # which are abstract


def test_a_file_names_only_types_of_the_table():
    with pytest.raises(KeyError):
        compiled.decode_records([["pathlib.PosixPath", {}]], {}, np.asarray)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(error, program, path, monkeypatch):
    def fail(_):
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        program.save(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_path_that_cannot_be_written_is_refused(program, tmp_path):
    for name, words in {".": "not a regular file", "absent/model.fw": "No such file"}.items():
        with pytest.raises(InputError, match=f"cannot write .*{words}"):
            program.save(tmp_path / name)


def test_a_link_and_permissions_outlast_a_save(program, path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    program.save(str(link))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and container.is_saved(path)


@pytest.mark.parametrize("options", [["--shape", "x=2x16"], []], ids=["pinned", "open"])
def test_the_compile_command(options, path):
    onnx.save(layer("n"), model := path.with_name("layer.onnx"))
    arguments = ["compile", str(model), "--target", "cpu", "-o", str(path), *options]
    result = CliRunner().invoke(application(), arguments, catch_exceptions=False)
    assert result.exit_code == 0 and ("no kernels" in result.output) == (not options)
    assert (fw.load(path).run(FEEDS)["y"] == Y).all()
