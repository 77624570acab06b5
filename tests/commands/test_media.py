import json

import pytest

from structgen.commands.files import InputError
from structgen.commands.media import MediaFolders


@pytest.fixture
def root(tmp_path, monkeypatch):
    for folder in ("input", "input-2", "work"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").touch()
    (tmp_path / "work" / "b.png").touch()
    (tmp_path / "input" / "link.png").symlink_to(tmp_path / "input-2" / "a.png")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path.resolve()


def test_media_are_found_beside_the_input_and_in_the_working_directory(root):
    found = MediaFolders("../input/rows.csv").locate(["a.png", "b.png", "data:,a"])
    assert found == [str(root / "input/a.png"), str(root / "work/b.png"), "data:,a"]


@pytest.mark.parametrize(
    "name",
    [
        "../input-2/a.png",
        "{}/input-2/a.png",
        "FILE://{}/input/%2e%2e/input-2/a.png",
        "~/input-2/a.png",
        "link.png",
    ],
)
def test_other_folders_must_be_named(root, name):
    name = name.format(root)
    with pytest.raises(InputError, match="--allowed-local-media-path"):
        MediaFolders("../input/rows.csv").locate(name)
    allowed = MediaFolders("../input/rows.csv", ["../input-2"])
    assert allowed.locate(name) == str(root / "input-2/a.png")


def test_every_way_to_name_a_file_is_held_to_that(generate, root):
    outside = "../input-2/a.png"
    rows = [{"prompt": "Hi", key: outside} for key in ("image", "audios", "video")]
    rows += [{"prompt": "Hi", "video": [[[outside], {"fps": 1}]]}]
    parts = [
        {"type": "image_url", "image_url": {"url": outside}},
        {"type": "audio", "path": outside},
    ]
    rows += [[{"role": "user", "content": [part]}] for part in parts]
    rows += [{"prompt": rows[-1]}, {"body": {"messages": rows[-1]}}]
    (root / "input/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, _ = generate("--input", "../input/rows.jsonl")
    errors = [json.loads(line)["error"] for line in out.splitlines()]
    assert status == 1 and ["is outside" in error for error in errors] == [True] * len(rows)
