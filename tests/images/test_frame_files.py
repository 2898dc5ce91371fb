from pathlib import Path

from PIL import Image

from sdcli.generation.input_validation import list_frame_files
from sdcli.media.header import FORMATS


def create_and_list_frames(*names):
    Path("frames").mkdir(exist_ok=True)
    for name in names:
        Path("frames", name).touch()
    return [path.name for path in list_frame_files(Path("frames"))]


def test_frames_are_in_natural_order():
    expected = ["0.png", "1.jpg", "2.png", "010.png", "11.png", "a2_9.png", "A2_10.PNG", "a10_1.png"]
    assert create_and_list_frames(*reversed(expected)) == expected


def test_hidden_files_directories_and_other_files_are_not_frames():
    Path("frames/2.png").mkdir(parents=True)
    assert create_and_list_frames("1.png", "._1.png", ".DS_Store", "notes.txt") == ["1.png"]
    assert list_frame_files(Path("absent")) == list_frame_files(Path("frames/1.png")) == []


def test_every_extension_of_an_input_format_is_accepted():
    names = [f"0{extension}" for extension, name in Image.registered_extensions().items() if name in FORMATS]
    assert set(create_and_list_frames(*names)) >= set(names) - {"0.avifs"}  # which is an image sequence
