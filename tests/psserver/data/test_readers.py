"""Files as people save them read the same as clean ones, and broken ones name the line and the cause."""

import bz2
import gzip
import lzma
import shutil

import numpy as np
import pytest
import zstandard
from PIL import Image

from psserver.config.job import Job
from psserver.data import load
from psserver.errors import InputError

X = np.float32([[0.5, 2, -3], [1.25, 0, 0], [0, 7, 1000], [4, 5, 6]])
CSV = "label,a,b,c\n1,0.5,2,-3\n-1,1.25,0,0\n1,0,7,1000\n-1,4,5,6\n"
BODY = CSV.partition("\n")[2]
LIBSVM = "+1 1:0.5 2:2 3:-3\n-1 1:1.25\n+1 2:7 3:1e3\n-1 1:4 2:5 3:6\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def read(source, **flags):
    """With itself as the test set, so that nothing is held out."""
    return load.for_job(Job(**{"data": str(source), "test_data": str(source), "seed": 0} | flags))


def assert_is_the_sample(data):
    for part in (data.train, data.test):
        np.testing.assert_array_equal(part.x, X)
        assert list(part.y) == [1, 0, 1, 0]


SAME = {
    "clean": CSV,
    "no header": BODY,
    "title": "Sales by region, 2026\n\n" + CSV,
    "padded title": "Export,,,\n,,,\n" + CSV + ",,,\n",
    "title and no header": "Export\n" + BODY,
    "numbered header": "label,0,1,2\n" + BODY,
    "pandas default header": "0,1,2,3\n" + BODY,
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "crlf and blank rows": CSV.replace("\n", "\r\n\r\n"),
    "decimal commas": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CSV.splitlines()),
    "spaces": CSV.replace(",", "   "),
    "padding": CSV.replace(",", " , "),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "comments": "# made by us\n" + CSV + "# the end\n",
    "label spellings": CSV.replace("\n1,0.5", "\n+1.0,0.5"),
    "text labels": BODY.replace("-1,", "no,").replace("1,0", "yes,0"),
    "accents both ways": BODY.replace("-1,", "no,").replace("1,0.5", "s\u00ed,0.5").replace("1,0,", "si\u0301,0,"),
    "gzip": gzip.compress(CSV.encode()),
    "bz2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zstd": zstandard.compress(CSV.encode()),
    "old mac": CSV.replace("\n", "\r"),
    "thousands": CSV.replace("1000", '"1,000"'),
    "thousands points": CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
    "money": CSV.replace("1000", '"$1,000.00"'),
    "accountants' minus": CSV.replace("-3", "(3.00)"),
    "minus last": CSV.replace("-3", "3-"),
    "lines within a cell": "label,a,b,c,id\n"
    + "".join(f'{row},"x ""y""\n{i}"\n' for i, row in enumerate(BODY.split())),
    "three decimals": CSV.replace("1000", "1000.000").replace(",7,", ",7.000,"),
    "bars within cells": "label,a,b,c,id\n" + "".join(f"{row},x|{i}\n" for i, row in enumerate(BODY.split())),
    "quotes after spaces": CSV.replace(",7,", ', "7",'),
    "units": CSV.replace("c\n", "c\n,kg,m,s\n"),
    "group names": "Kind,Sizes,,\n" + CSV,
    "label last": "a,b,c,Target\n0.5,2,-3,1\n1.25,0,0,-1\n0,7,1000,1\n4,5,6,-1\n",
    "row numbers and ids": ",label,a,b,c,UserId\n" + "".join(f"{i},{row},9{i}\n" for i, row in enumerate(BODY.split())),
    "libsvm": LIBSVM,
    "libsvm unsorted": LIBSVM.replace("1:4 2:5", "2:5 1:4"),
    "libsvm from zero": LIBSVM.replace(" 1:", " 0:").replace(" 2:", " 1:").replace(" 3:", " 2:"),
    "libsvm on windows": ("# ours\n" + LIBSVM).replace("\n", " \r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_text_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert_is_the_sample(read(write(tmp_path / "DATA.TXT", SAME[name])))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV.replace("7,1000", "7"), "line 4: 3 values, expected 4"),
        (CSV.replace("7,1000", "7,1,000"), "line 4: 5 values"),
        ('label,a\n1,"1,000"\n0,"2,500"\n', "'1,000' may have a decimal comma or a thousands"),
        ("label,a\n1,01/02/2024\n0,03/04/2024\n", "'01/02/2024' may have the day or the month first"),
        (CSV.replace(",7,", ",about 7,"), "line 4, column 'b': 'about 7' is not a number"),
        (CSV.replace("1.25", '"1,25"'), "column 'a': '0.5' to '4' fit no one format"),
        ("label,a\n" + "".join(f"{i % 2},{i} kg\n" for i in range(30)), "values such as '0 kg' have a unit"),
        ("label;a\n1;1.200\n0;950\n", "'1.200' may have a decimal point or a thousands"),
        ('label,a,b\n1,1,x\n0,2,x\n1,3,"y\n0,4,x\n', "a quote may be left open"),
        ('label,a,b\n1,1,x\n0,2,"x\n1,3,y\n0,4,"x\n', "a quote may be left open"),
        (CSV.replace(",7,", ",inf,"), "line 4, column 'b': the value is infinite"),
        (CSV.replace(",7,", ",1e99,"), "line 4, column 'b'"),
        (BODY.replace("0.5", "O.5"), "line 1, column 1: 'O.5'"),
        (CSV.replace("\n-1,4", "\nNA,4"), "line 5: the label is missing"),
        (CSV + "Total,1,2,3\n", "'Total' once"),
        (SAME["text labels"] + "Sum,1,2,3\n", "'Sum' once"),
        (CSV + "#DIV/0!,1,2,3\n", "line 6: the label is missing"),
        (SAME["text labels"] + "yes.,1,2,3\n", "'yes' and 'yes.'"),
        (SAME["text labels"] + "\x1b[2J,1,2,3\n", "control character"),
        (BODY.replace("-1,4", "No,4").replace("-1,", "no,"), "'No' and 'no'"),
        (CSV.replace("\n-1,4", "\n0.37,4"), "0.37, which is not a class"),
        (CSV.encode() + b"caf\xe9,1,2,3\n", "is not UTF-8 text, and its encoding cannot be known"),
        ("label,a\n", "has no samples"),
        ("", "has no rows"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "a Git LFS pointer"),
        (LIBSVM.replace("2:7", "2:x"), "line 3: .* expected LABEL INDEX:VALUE"),
        (LIBSVM.replace("1:4 2:5", "2:4 2:5"), "line 4"),
        (LIBSVM.replace("-1 1:1.25", "1,2 1:1.25"), "line 2: it has several labels"),
        (LIBSVM.replace("1:1.25", "1:nan"), "line 2: a value is NaN"),
    ],
)
def test_broken_or_ambiguous_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / "data.csv", content))


@pytest.mark.parametrize("column", ["Kind", "3", "-1"])
def test_label_column_goes_by_name_or_index(tmp_path, column):
    moved = ["a,b,c,kind", *(",".join([*row.split(",")[1:], row.split(",")[0]]) for row in BODY.splitlines())]
    assert_is_the_sample(read(write(tmp_path / "data.csv", "\n".join(moved)), label_column=column))


def test_other_files_are_read_as_the_training_data_was(tmp_path):
    schema = read(write(tmp_path / "train.csv", CSV)).schema
    for content in (
        "c,a,label,b\n-3,0.5,,2\n",
        "b,a,c\n2,0.5,-3\n",
        "0.5,2,-3\n",
        "1,0.5,2,-3\n",
        "0 1:0.5 2:2 3:-3\n",
    ):
        ((_, x),) = load.inputs(write(tmp_path / "new", content), schema)
        np.testing.assert_array_equal(x, X[:1])
    assert np.asarray(load.inputs(write(tmp_path / "new", "1 2:1\n"), schema)[0][1]).tolist() == [[0, 1, 0]]
    assert np.asarray(load.inputs(write(tmp_path / "new", "1 1:2 9:1\n"), schema)[0][1]).tolist() == [[2, 0, 0]]
    for content, cause in (("a,b,d\n1,2,3\n", "no single column 'c'"), ("a,b,c\n1,x,3\n", "line 2, column 'b'")):
        with pytest.raises(InputError, match=cause):
            load.inputs(write(tmp_path / "new", content), schema)


@pytest.mark.parametrize("source", ["set", "set/*.csv", "set.zip", "set.tar.gz"])
def test_parts_and_their_test_file_are_found_by_folder_glob_or_archive(tmp_path, source):
    lines = CSV.splitlines(keepends=True)
    for name, rows in (("latest-1.csv", lines[:3]), ("latest-2.csv", lines[:1] + lines[3:]), ("test.csv", lines)):
        write(tmp_path / "set" / name, "".join(rows))
    write(tmp_path / "set" / "README.md", "1, 2, 3")
    for kind in ("zip", "gztar"):
        shutil.make_archive(tmp_path / "set", kind, tmp_path, "set")
    assert_is_the_sample(read(tmp_path / source, test_data=None))


def test_npz_has_its_own_test_set_and_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", X_train=X, y_train=np.eye(2)[[1, 0, 1, 0]], x_test=X, y_test=[[1], [0], [1], [0]])
    assert_is_the_sample(read(tmp_path / "a.npz", test_data=None))
    for arrays, cause in (
        ({"x": X, "y": np.array([None] * 4)}, "allow_pickle"),
        ({"x": X, "y": [0, 1]}, "each of 4 samples"),
        ({"x": np.where(X == 7, np.nan, X), "y": [0, 1, 0, 1]}, "sample 2 of"),
        ({"x": X[:, :0], "y": [0, 1, 0, 1]}, "expected numbers with a row for each sample"),
        ({"pixels": X}, "holds pixels"),
    ):
        np.savez(tmp_path / "b.npz", **arrays)
        with pytest.raises(InputError, match=cause):
            read(tmp_path / "b.npz")


def test_padding_of_an_arrays_labels_makes_no_class(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=["yes", "no ", "yes", "no"])
    assert_is_the_sample(read(tmp_path / "a.npz"))


@pytest.fixture
def pictures(tmp_path):
    for name, mode, size, colour in [
        ("train/10/a.PNG", "RGB", (6, 4), (255, 0, 0)),
        ("train/10/test.bmp", "L", (12, 12), 9),
        ("train/2/c.png", "RGBA", (6, 4), (0, 0, 0, 0)),
        ("train/2/d.png", "I;16", (6, 4), 0x8000),
        ("test/2/e.jpg", "RGB", (30, 30), (0, 0, 0)),
    ]:
        write(tmp_path / name, "")
        Image.new(mode, size, colour).save(tmp_path / name)
    for stray in (".DS_Store", "train/2/Thumbs.db", "train/2/._c.png", "train/10/notes.txt", "labels.csv"):
        write(tmp_path / stray, b"\0junk")
    return tmp_path


def test_class_folders_of_mixed_images(pictures):
    data = read(pictures, test_data=None)
    assert (data.classes, data.input_shape, list(data.train.y), list(data.test.y)) == (
        ("2", "10"),
        (4, 6, 3),
        [1, 1, 0, 0],
        [0],
    )
    assert data.train.x[:, 0, 0].tolist() == [[255, 0, 0], [9, 9, 9], [255, 255, 255], [128, 128, 128]]
    assert read(pictures / "train").signature == data.signature
    np.testing.assert_array_equal(load.inputs(str(pictures / "test/2/e.jpg"), data.schema)[0][1], data.test.x)


@pytest.mark.parametrize(
    ("name", "length", "cause"),
    [
        ("train/2/bad.jpg", 0, "bad.jpg is not a"),
        ("train/2/cut.png", 45, "cut.png"),
        ("train/x.png", 999, "class folder"),
    ],
)
def test_broken_or_misplaced_image_is_never_dropped(pictures, name, length, cause):
    write(pictures / name, (pictures / "train/10/a.PNG").read_bytes()[:length])
    with pytest.raises(InputError, match=cause):
        read(pictures)
