"""Each student's numbers, from the sheet to the table of marks."""

import csv
import re
import shutil

import pytest

from course import _numbers, _sheets, _submissions, assignments

SECRET = "a secret for the test"
NAMES = "Jane Doe", "राम", "रीमा", "A <b>"
KEY = _sheets.answers([*NAMES], ["simclr"], SECRET.encode())


def numbers(name, factors=(1, 1, 1)):
    answers = enumerate(zip(KEY[name]["simclr"], factors, strict=True), 1)
    return f"name: {name}\n" + "".join(f"simclr {i}: {a * f}\n" for i, (a, f) in answers)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(assignments.marking, "score", lambda *_: (1, ""))
    (tmp_path / "roster").write_text("\n".join(NAMES), "utf-8")
    (tmp_path / "secret").write_text(SECRET, "utf-8")
    return lambda line: assignments.main(f"{line} simclr --roster roster --secret secret".split())


def marked(command, folder, files):
    """They are handed over as a zip of the folder that holds them."""
    (folder / "class").mkdir()
    for name, text in files.items():
        (folder / "class" / name).write_text(text, "utf-8")
    shutil.make_archive("all", "zip", folder, "class")
    command("class all.zip")
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        return {line["student"]: line for line in csv.DictReader(file)}


def test_the_table_has_every_part_and_every_student(command, tmp_path):
    files = {
        "doe_jane_LATE_12_34_simclr.py": "",
        "doe_jane_LATE_12_35_numbers-1.txt": numbers("Jane Doe", (1.029, 0.969, 1)),
        "anon_Ab3xZ_678901_simclr.py": "",
        "anon_Ab3xZ_678902_numbers.txt": numbers("रीमा"),
    }
    lines = marked(command, tmp_path, files)
    found = {label: (line["on the roster"], line["total"]) for label, line in lines.items()}
    assert found == {
        "doe_jane_12": ("Jane Doe", "10"),
        "anon_Ab3xZ": ("रीमा", "14"),
        **{name: (name, "0") for name in ("राम", "A <b>")},
    }
    jane = lines["doe_jane_12"]
    assert [jane[f"simclr.number {i}"] for i in (1, 2, 3)] == ["4", "0", "4"]
    assert jane["simclr.working 3"] == jane["simclr.experiment"] == ""
    assert "NOT GRADED" in lines["राम"]["feedback"] and "NOT GRADED" not in jane["feedback"]


def test_a_classmates_file_earns_nothing(command, tmp_path):
    labels = "doejane_1", "anon_X", "राम_2"
    lines = marked(command, tmp_path, {f"{x}_9_numbers.txt": numbers("Jane Doe") for x in labels})
    assert [lines[label]["total"] for label in labels] == ["12", "0", "0"]


def test_the_sheets_own_lines_are_read_and_names_stay_text(command, tmp_path):
    command("sheets out"), command("key key.md")
    assert r"# A \<b\>" in (tmp_path / "key.md").read_text("utf-8")
    blank = re.search("```text\n(.*)```", (tmp_path / "out/राम.md").read_text("utf-8"), re.S)[1]
    filled = blank.replace("2:", f"2: {KEY['राम']['simclr'][1]}")
    assert marked(command, tmp_path, {"anon_a_1_numbers.txt": filled})["anon_a"]["total"] == "4"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "line, value",
    [
        *((f"Byol 2 = {text}", [12.5]) for text in ("12.5", "12,5°", "1.25e1 steps", "1250 %")),
        ("byol2: 0,125", [0.125]),
        ("byol 2: 1,250", [1.25, 1250]),
        *((f"byol 2: {text}", None) for text in ("1 or 2", "1/8", "", "1\rbyol 2: 2")),
    ],
)
def test_a_number_as_people_write_it(tmp_path, line, value, encoding):
    (tmp_path / "Numbers.txt.txt").write_bytes(f"byol 1: 3\r\n{line}\r\n".encode(encoding))

    def read():
        return _numbers.readings(_numbers.entry([("all", tmp_path)], "byol 2"))

    if value is None:
        pytest.raises(_submissions.NotGraded, read)
    else:
        assert read() == value


@pytest.mark.parametrize(
    "name, student",
    [
        ("LATE_anon_Qq7Tw_678902_simclr.py", "anon_Qq7Tw"),
        ("anon_Qq7Tw_LATE_678902_simclr-1.py", "anon_Qq7Tw"),
        ("team_1_4444_678904_simclr.py", "team_1_4444"),
        ("team_1_LATE_4444_678904_week_2_simclr.py", "team_1_4444"),
        ("platejohn_12_3456_2027_01_simclr (2).py", "platejohn_12"),
        ("plate_john_12_3456_John Plate-simclr.py", "plate_john_12"),
    ],
)
def test_a_file_is_known_by_how_its_name_ends(tmp_path, name, student):
    (tmp_path / name).write_bytes(b"mine")
    ((found, entries),) = _submissions.by_student(tmp_path).items()
    assert (found, _submissions.find(entries, "simclr.py")) == (student, b"mine")


def test_a_test_file_or_a_backup_never_stands_in_for_the_real_one(tmp_path):
    for name in "test_ood.py", "flood.py":
        (tmp_path / name).write_bytes(b"another")
    pytest.raises(_submissions.NotGraded, _submissions.find, [("all", tmp_path)], "ood.py")
    (tmp_path / "old_ood.py").write_bytes(b"old")
    (tmp_path / "deeper").mkdir()
    (tmp_path / "deeper/ood.py").write_bytes(b"mine")
    assert _submissions.find([("all", tmp_path)], "ood.py") == b"mine"


def test_another_students_numbers_are_flagged_and_honest_mistakes_are_not(command, tmp_path):
    copied = numbers("Jane Doe", (1.01, 0.99, 1.02)).replace("Jane Doe", "राम")
    files = {
        "राम_1_9_numbers.txt": copied,
        "रीमा_2_9_numbers.txt": numbers("रीमा", (2, 0.5, 1)),
        "doejane_3_9_numbers.txt": numbers("Jane Doe"),
    }
    lines = marked(command, tmp_path, files)
    flagged = {label: line["copied from?"] for label, line in lines.items() if line["copied from?"]}
    assert flagged == {"राम_1": "Jane Doe"}


def test_a_student_is_told_how_numbers_txt_is_read(command, tmp_path, capsys):
    (tmp_path / "numbers.txt").write_bytes(b"name: Jane\nsimclr 1: 12,5 steps\nsimclr 2: 1/8\n")
    assignments.main(["grade", ".", "simclr"])
    printed = capsys.readouterr().out
    assert "simclr 1: 12.5\n" in printed and printed.count("WOULD NOT BE GRADED") == 2
    assert "'1/8' is not one plain number" in printed
