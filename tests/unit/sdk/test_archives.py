import hashlib
import io
import os
import socket
import subprocess
import tarfile
import tracemalloc

import pytest

from moorage import InvalidInputError
from moorage.code.archive import CHUNK_BYTES, LIMIT_BYTES, Source, chunks, measure


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def git(directory, *arguments):
    settings = ["user.name=Test", "user.email=test@example.com", "protocol.file.allow=always"]
    command = ["git", *(part for setting in settings for part in ("-c", setting)), *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


def repository(root, files):
    write(root, files)
    git(root, "init", "-b", "main")
    git(root, "add", "--force", ".")
    git(root, "commit", "-m", "first")
    return root


def opened(source):
    return tarfile.open(fileobj=io.BytesIO(b"".join(chunks(source))))


def files_in(source):
    with opened(source) as archive:
        return {
            member.name.removeprefix("content/"): archive.extractfile(member).read()
            for member in archive
            if member.isfile()
        }


def digest(source):
    return measure([source])[0].digest


def test_the_digest_depends_on_content_alone(tmp_path):
    first = write(tmp_path / "first", {"a": "1", "b/c": "2"})
    second = write(tmp_path / "second", {"b/c": "2", "a": "1"})
    os.utime(second / "a", (1, 1))
    (second / "a").chmod(0o600)
    (second / "b").chmod(0o700)
    assert digest(Source(first)) == digest(Source(second))
    assert digest(Source(first)) == hashlib.sha256(b"".join(chunks(Source(first)))).hexdigest()

    (second / "a").chmod(0o700)
    assert digest(Source(first)) != digest(Source(second))


def test_members_are_sorted_and_carry_only_the_executable_bit(tmp_path):
    write(tmp_path, {"z": "", "run.sh": "", "dir/a": ""})
    (tmp_path / "run.sh").chmod(0o4710)
    with opened(Source(tmp_path)) as archive:
        assert [(m.name, m.mode, m.uid + m.gid + m.mtime, m.uname) for m in archive] == [
            ("content", 0o755, 0, ""),
            ("content/dir", 0o755, 0, ""),
            ("content/dir/a", 0o644, 0, ""),
            ("content/run.sh", 0o755, 0, ""),
            ("content/z", 0o644, 0, ""),
        ]


def test_a_single_file_is_the_content(tmp_path):
    write(tmp_path, {"train.py": "x", ".gitignore": "*"})
    assert files_in(Source(tmp_path / "train.py")) == {"content": b"x"}


def test_links_arrive_as_links_and_only_the_named_path_is_followed(tmp_path):
    real = write(tmp_path / "real", {"a": "1"})
    outside = write(tmp_path / "outside", {"secret": "no"})
    links = {"self": ".", "out": str(outside), "dangling": "nowhere"}
    for name, target in links.items():
        (real / name).symlink_to(target)
    (tmp_path / "named").symlink_to(real)

    with opened(Source(tmp_path / "named")) as archive:
        assert {m.name.removeprefix("content/"): m.linkname for m in archive if m.issym()} == links
    assert files_in(Source(tmp_path / "named")) == {"a": b"1"}


def test_sockets_and_fifos_are_skipped(tmp_path, monkeypatch):
    write(tmp_path, {"a": "1"})
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.mkfifo(".dstackignore")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        with opened(Source(tmp_path)) as archive:
            assert archive.getnames() == ["content", "content/a"]
    with pytest.raises(InvalidInputError, match="neither a file nor a directory"):
        digest(Source(tmp_path / "pipe"))


@pytest.mark.parametrize("is_repo", [False, True])
def test_odd_names_are_kept(tmp_path, is_repo):
    names = ["a b/c d", "new\nline", "é😀", "-rf", '$(x)"\\', "n" * 200, os.fsdecode(b"caf\xe9")]
    repository(tmp_path, dict.fromkeys(names, "x"))
    assert set(files_in(Source(tmp_path, is_repo))) == set(names)


@pytest.mark.parametrize("ignore_file", [".gitignore", ".dstackignore"])
@pytest.mark.parametrize("saved", ["{}\n{}\n", "\ufeff{}\r\n{}\r\n"])
def test_ignore_files_apply_however_they_were_saved(tmp_path, ignore_file, saved):
    write(
        tmp_path, {ignore_file: saved.format("*.log", "data/"), "a.log": "", "data/x": "", "b": ""}
    )
    assert set(files_in(Source(tmp_path))) == {ignore_file, "b"}


@pytest.mark.parametrize(
    ("top", "nested"),
    [
        ("*.log\n", "!keep.log\n"),
        ("/a.py\nbuild/\n", "/a.py\n"),
        ("*\n!*/\n!*.py\n", ""),
        ("build/\n", "!build/\n"),
        ("build\n!build/out.py\n", ""),
        ("sub/*\n!sub/build/\n", ""),
        ("build/**\n!build/out.py\n", ""),
        ("/*\n!/sub/ \n", "**\n!*.log\n"),
        ("sub/\n!sub/\n", "*/\n"),
        ("**/build/*.py\n", "!out.py\n"),
        ("a.py/\n!\nbad\\\n[\n# a.log\n", ""),
    ],
)
def test_a_plain_directory_is_filtered_as_git_would(tmp_path, top, nested):
    names = ["a.py", "a.log", "keep.log", "build/out.py", "build/out.bin"]
    write(tmp_path, dict.fromkeys([*names, *(f"sub/{name}" for name in names)], ""))
    write(tmp_path, {".gitignore": top, "sub/.gitignore": nested})
    git(tmp_path, "init")
    expected = git(tmp_path, "ls-files", "--others", "--exclude-per-directory=.gitignore").split()
    assert set(files_in(Source(tmp_path))) == set(expected)


def test_a_repo_ships_its_working_tree_as_git_sees_it(tmp_path):
    tracked = {".gitignore": "*.bin\n", "kept.bin": b"\0\xff", "edited": "old", "deleted": "x"}
    repository(tmp_path, {**tracked, "private/key": "x"})
    (tmp_path / "deleted").unlink()
    write(tmp_path, {"edited": "new", "untracked": "u", "ignored.bin": "", "excluded": ""})
    write(tmp_path, {".git/info/exclude": "excluded\n", ".dstackignore": "private/\n.*ignore\n"})
    assert files_in(Source.repo(tmp_path)) == {
        "kept.bin": b"\0\xff",
        "edited": b"new",
        "untracked": b"u",
    }


def test_a_tracked_directory_that_became_a_link_is_not_walked(tmp_path):
    repo = repository(tmp_path / "repo", {"data/file": "tracked"})
    write(tmp_path / "elsewhere", {"file": "outside"})
    (repo / "data/file").unlink()
    (repo / "data").rmdir()
    (repo / "data").symlink_to(tmp_path / "elsewhere")
    with opened(Source.repo(repo)) as archive:
        assert [(m.name, m.issym()) for m in archive] == [
            ("content", False),
            ("content/data", True),
        ]


def test_submodules_are_shipped_by_their_own_rules_and_at_their_recorded_commit(tmp_path):
    library = repository(tmp_path / "library", {"lib.py": "1", ".gitignore": "*.tmp\n"})
    repo = repository(tmp_path / "repo", {"main.py": ""})
    git(repo, "submodule", "add", str(library), "vendor")
    git(repo, "commit", "-m", "vendor")
    write(repo, {"vendor/lib.py": "2", "vendor/x.tmp": ""})

    shipped = files_in(Source.repo(repo))
    assert set(shipped) == {".gitmodules", "main.py", "vendor/.gitignore", "vendor/lib.py"}
    assert shipped["vendor/lib.py"] == b"2"
    assert files_in(Source.repo(repo, branch="main"))["vendor/lib.py"] == b"1"


def test_a_directory_that_an_outer_repository_ignores_is_still_shipped(tmp_path):
    repository(tmp_path, {".gitignore": "*\n"})
    project = write(tmp_path / "project", {"a": "1", ".gitignore": "b\n.gitignore\n", "b": ""})
    assert files_in(Source.repo(project)) == {"a": b"1"}


def test_a_branch_or_commit_ships_that_revision_and_leaves_the_repo_alone(tmp_path):
    repository(tmp_path, {"app/v": "1", ".gitattributes": "app/v export-ignore\n"})
    first = git(tmp_path, "rev-parse", "HEAD").strip()
    git(tmp_path, "switch", "-c", "next")
    write(tmp_path, {"app/v": "2"})
    git(tmp_path, "commit", "-am", "second")
    write(tmp_path, {"app/v": "dirty", "untracked": ""})
    status = git(tmp_path, "status", "--short")

    assert files_in(Source.repo(tmp_path, branch="main"))["app/v"] == b"1"
    assert set(files_in(Source.repo(tmp_path, branch="next"))) == {"app/v", ".gitattributes"}
    assert files_in(Source.repo(tmp_path / "app", branch="next", commit=first[:8])) == {"v": b"1"}
    assert git(tmp_path, "status", "--short") == status
    with pytest.raises(InvalidInputError, match="has no branch --nope"):
        Source.repo(tmp_path, branch="--nope")


def test_too_much_is_refused_before_anything_is_read_and_names_the_largest_files(tmp_path):
    for name, size in {"model.bin": LIMIT_BYTES // 2, "data.bin": LIMIT_BYTES * 250}.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    with pytest.raises(InvalidInputError, match=r"(?s)limit is 4 GiB.*data\.bin.*model\.bin") as e:
        next(chunks(Source(tmp_path)))
    assert e.value.reason == "CODE_TOO_LARGE"


def test_a_large_file_is_streamed_in_bounded_memory(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(100 * CHUNK_BYTES)
    tracemalloc.start()
    try:
        largest_chunk = max(map(len, chunks(Source(tmp_path))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert largest_chunk == CHUNK_BYTES
    assert peak < 10 * CHUNK_BYTES


def test_files_that_change_under_the_reader_give_a_whole_archive_or_an_error(tmp_path):
    write(tmp_path, {"a": bytes(3 * CHUNK_BYTES), "b": "gone"})
    pieces = chunks(Source(tmp_path))
    start = next(pieces)
    (tmp_path / "b").unlink()
    with tarfile.open(fileobj=io.BytesIO(start + b"".join(pieces))) as archive:
        assert archive.getnames() == ["content", "content/a"]

    pieces = chunks(Source(tmp_path))
    next(pieces)
    os.truncate(tmp_path / "a", 1)
    with pytest.raises(InvalidInputError, match="shrank"):
        list(pieces)


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match="nope: No such file"):
        digest(Source(tmp_path / "nope"))
