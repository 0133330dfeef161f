"""A table's label, its kinds of column, and their preparation."""

import datetime
import gzip
import json
import logging
import shutil
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlsxwriter
from sklearn.datasets import load_digits

from psserver.config.addresses import free_address
from psserver.config.input_schema import InputSchema
from psserver.config.job import Job
from psserver.data import dataset, load, raw, spool
from psserver.errors import InputError
from tests.daemons import assert_one_line, capped
from tests.psserver.data.test_readers import read, write

ROWS = range(40)
MIXED = [["label", "town", "member", "joined", "age"]] + [
    [
        i % 2,
        ("Oslo", "Lima", None)[i % 3],
        i % 4 == 0,
        datetime.date(2024, 1 + i % 9, 1 + i % 28),
        None if i == 5 else i % 7,
    ]
    for i in ROWS
]


def table(folder, rows, name="data.csv"):
    return write(folder / name, "".join(",".join("" if c is None else str(c) for c in row) + "\n" for row in rows))


def stored(schema):
    return InputSchema.from_plain(json.loads(json.dumps(schema.to_plain())))


def served(given, schema):
    """Prepares rows, or a mapping of columns, as a server does."""
    named = given if isinstance(given, dict) else {"input": given}
    arrays = {name: np.array(values, object) for name, values in named.items()}
    return raw.prepared(arrays, [raw.Spec("x", schema.shape, "float32")], schema)[0]


def made(header, row):
    return [*[header.split()] * bool(header), *map(row, ROWS)]


@pytest.mark.parametrize(
    ("rows", "task", "label"),
    [
        (made("visits glucose Outcome", lambda i: (i % 5, 90.5 + i, i % 2)), None, 2),
        (made("", lambda i: (i % 5, 90.5 + i, ("no", "yes")[i % 2])), None, 2),
        (made("", lambda i: (i / 7, 90.5 + i, i % 3)), None, 2),
        (made("", lambda i: (20 + i, "ab"[i % 2], "cde"[i % 3], "xy"[i % 2])), None, 3),
        (made("", lambda i: (i % 10, i % 16, i % 15, i % 3)), None, "column 0, column 3"),
        (made("", lambda i: (i % 15 + 1, i / 3, int(i == 7))), None, "column 0, column 2"),
        (made("", lambda i: (20.5 + i, "ab"[i % 2], int(i == 7))), None, 2),
        (made("", lambda i: ("abc"[i % 3], i / 3, i % 9)), None, "column 0, column 2"),
        (made("", lambda i: (i / 9, i / 7, 90.5 + i)), "regression", "column 0, column 2"),
        (made("digit x y", lambda i: (i % 10, i / 3, i / 7)), None, 0),
        (made("a kind b", lambda i: (i / 3, "xyz"[i % 3], i / 7)), None, 1),
        (made("price area rooms", lambda i: (8100.5 + i, i / 2, i % 4)), "regression", "'price', 'rooms'"),
        (made("rooms area price", lambda i: (i % 4, i / 2, 8100.5 + i)), "regression", "'rooms', 'price'"),
        (made("", lambda i: (i % 17, i / 3, i / 7, i % 2)), None, "column 0, column 3"),
        (made("kind size sex", lambda i: ("abc"[i % 3], i / 3, "mf"[i % 2])), None, "'kind', 'sex'"),
    ],
)
def test_label_is_the_named_column_or_the_one_that_can_be(tmp_path, rows, task, label):
    if isinstance(label, int):
        assert read(table(tmp_path, rows), task=task).schema.label_column == label
    else:
        with pytest.raises(InputError, match=f"the label could be {label}; name it with --label-column"):
            read(table(tmp_path, rows), task=task)


def test_model_of_ones_own_may_regress_on_either_end(tmp_path):
    with pytest.raises(InputError, match="could be column 0, column 2"):
        read(table(tmp_path, made("", lambda i: (i % 4, i / 2, 8100.5 + i))), model="own.py:build")


@pytest.mark.parametrize("flags", [{}, {"model": "own.py:build"}, {"task": "regression"}])
@pytest.mark.parametrize("kind", ["digits", "scaled", "black and white", "noise"])
def test_rows_of_pixels_have_their_label_at_the_end_that_is_no_pixel(tmp_path, kind, flags):
    digits, noise = load_digits(), np.random.default_rng(0).integers(0, 256, (300, 64))
    x, y = digits.data[:300], digits.target[:300]
    x = {"digits": x, "scaled": x / 16, "black and white": 1 * (x > 7), "noise": noise}[kind]
    for rows, place in ((np.c_[y, x], 0), (np.c_[x, y], 64)):
        assert read(table(tmp_path, rows), **flags).schema.label_column == place


@pytest.mark.parametrize("names", [("001", "01", "02"), ("AS", "EU", "NA"), ("K", "Mg", "Na")])
def test_classes_that_look_like_numbers_or_gaps_are_named_as_written(tmp_path, names):
    table(tmp_path, made("size label", lambda i: (i / 2, names[i % 3])), "train.csv")
    table(tmp_path, [["size", "label"], [1, names[2]]], "test.csv")
    data = read(tmp_path, test_data=None)
    assert (data.classes, data.train.y[:3].tolist(), data.test.y.tolist()) == (names, [0, 1, 2], [2])
    assert load.for_job(Job(data=str(tmp_path)), like=stored(data.schema)).signature == data.signature


def test_na_is_a_class_only_among_abbreviations_and_the_log_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        read(table(tmp_path, made("size label", lambda i: (i / 2, ("EMEA", "NA")[i % 2]))))
    assert "in which NA is a class" in caplog.text
    with pytest.raises(InputError, match="line 4: the label is missing"):
        read(table(tmp_path, made("size label", lambda i: (i / 2, ("YES", "NO", "NA")[i % 3]))))


def test_padded_classes_take_the_places_of_a_models_numbers(tmp_path):
    data = read(table(tmp_path, made("size label", lambda i: (i / 2, ("03", "01")[i % 2]))))
    assert data.with_classes(("0", "1", "2", "3")).train.y[:2].tolist() == [3, 1]


def test_padded_numbers_and_named_columns_are_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_BYTES", 300)
    rows = made("zip shop size label", lambda i: ("00007" if i > 37 else 10001, i % 3, f"0{i}.5", i % 2))
    schema = read(table(tmp_path, rows), category_columns="Shop").schema
    assert [column.categories for column in schema.features] == [("00007", "10001"), ("0", "1", "2"), ()]
    assert served([["00007", 2, 1], [7, 9, 1]], schema).tolist() == [[1, 0, 0, 0, 1, 1], [1, 0, 0, 0, 0, 1]]
    with pytest.raises(InputError, match="no single column 'shed' for --category-columns"):
        read(table(tmp_path, rows), category_columns="shed")
    with pytest.raises(InputError, match="--category-columns is for tables"):
        read("digits", category_columns="0")


@pytest.mark.parametrize("source", ["set", "set/*/*", "set.zip"])
def test_partitioned_table_has_the_columns_that_its_folders_name(tmp_path, source):
    columns = {"size": [i / 2 for i in ROWS], "rooms": [i % 5 for i in ROWS], "label": ["not valid", "test"] * 20}
    pyarrow.parquet.write_to_dataset(pa.table(columns), top := tmp_path / "run=1" / "set", ["label"])
    pyarrow.parquet.write_metadata(pa.table(columns).schema, top / "_common_metadata")
    pyarrow.parquet.write_table(pa.table(columns)[:0].drop("label"), top / "label=test" / "empty.parquet")
    shutil.make_archive(top, "zip", top)
    data = read(top.parent / source)
    assert (data.schema.columns, data.classes) == (("size", "rooms", "label"), ("not valid", "test"))
    assert (data.test.x[20].tolist(), data.test.y[20]) == ([0.5, 1], 1)


def test_lists_and_structs_give_a_feature_for_each_element(tmp_path):
    columns = {"vector": [[i, -i] for i in ROWS], "at": [{"x": i % 3} for i in ROWS], "label": [0, 1] * 20}
    columns["tags"] = [[1] * i for i in ROWS]
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "data.parquet")
    data, given = read(path), {"vector": [[5, -5]], "at.x": [2]}
    assert data.train.x[5].tolist() == served(given, data.schema)[0].tolist() == [5, -5, 2]
    for wrong, lacking in (({"vector": [[5]]}, r"vector\[1]"), ({"at.x": [[1, 2]]}, "at.x")):
        with pytest.raises(InputError, match=f"a row has no '{lacking}'"):
            served(given | wrong, data.schema)
    assert read(path, drop_columns="vector").input_shape == (1,)


def test_workbook_gives_its_visible_sheet_and_times_of_day_as_hours(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx", {"default_date_format": "hh:mm"}) as book:
        hidden, shown = book.add_worksheet(), book.add_worksheet()
        for number, row in enumerate(made("size label", lambda i: (i, "xyz"[i % 3])) * 2):
            hidden.write_row(number, 0, row)
        for number, row in enumerate(made("at label", lambda i: (datetime.time(i // 2, i % 2 * 30), "ab"[i % 2]))):
            shown.write_row(number, 0, row)
        shown.activate()
        hidden.hide()
    data = read(path)
    assert (data.classes, data.train.x[:, 0].tolist()) == (("a", "b"), [i / 2 for i in ROWS])
    assert served([["1:30 PM"], ["12:15 am"]], data.schema).tolist() == [[13.5], [0.25]]


def test_words_that_resemble_numbers_are_categories_and_a_time_is_no_quantity(tmp_path):
    rows = made("square pool size label", lambda i: (f"E{i % 4}", ("NA", "None")[i % 2] if i else "Yes", i, i % 2))
    schema = read(table(tmp_path, rows)).schema
    assert [column.categories for column in schema.features] == [("e0", "e1", "e2", "e3"), ("none", "yes"), ()]
    with pytest.raises(InputError, match="column 2: '12:30'"):
        served([["E1", "Yes", "12:30", 0]], schema)


def test_typed_numbers_are_no_thousands_beside_decimal_commas(tmp_path):
    schema = read(table(tmp_path, made("a b label", lambda i: (i / 2, i / 4, i % 2)))).schema
    assert served([["2,5", 1.125], ["1,5", 3]], schema).tolist() == [[2.5, 1.125], [1.5, 3]]


def dates_read(folder, texts):
    data = read(table(folder, [["day", "label"], *([f'"{text}"', i % 2] for i, text in enumerate(texts))]))
    days = data.train.x[:, 0].astype(float) + data.schema.features[0].offset
    return data, [datetime.datetime(1970, 1, 1) + datetime.timedelta(minutes=round(24 * day) * 60) for day in days]


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M:%S.000Z", "%Y/%m/%d %H:%M", "%d.%m.%Y, %H:%M:%S", "%m/%d/%Y %I:%M %p", "%d-%b-%y %H:%M"),
        *("%A, %B %d, %Y %H:%M", "%a, %d %b %Y %H:%M:%S +0000"),
        *("%d/%m/%Y %-H:%M:%S", "%b %d, %Y %-I:%M:%S %p", "%Y/%m/%dT%-H:%M"),
    ],
)
def test_dates_read_the_same_however_they_are_written(tmp_path, pattern):
    dates = [datetime.datetime(2020, 1, 1) + datetime.timedelta(hours=211 * i) for i in ROWS]
    assert dates_read(tmp_path, [date.strftime(pattern) for date in dates])[1] == dates


def test_dates_with_and_without_a_time_share_a_column(tmp_path):
    data, dates = dates_read(tmp_path, ["13 Jan 2024", "13 Jan 2024 9:00:00", "NA", "14 Jan 2024 11:00:00 PM"])
    assert [(date.day, date.hour) for date in dates] == [(13, 0), (13, 9), (13, 9), (14, 23)]
    assert served([[None]], data.schema).tolist() == data.train.x[2:3].tolist()


def test_order_of_a_date_is_not_taken_from_first_rows_that_fit_both(tmp_path):
    with pytest.raises(InputError, match="the day or the month first"):
        dates_read(tmp_path, ["01/01/2024"] * 3000 + ["02/01/2024"])


def test_dates_without_end_are_marked_as_open(tmp_path):
    data, dates = dates_read(tmp_path, ["2024-01-01", "9999-12-31", "2024-01-05", "", "2024-01-03"])
    assert ([date.day for date in dates], data.train.x[:, 4:].T.tolist()) == (
        [1, 3, 5, 3, 3],
        [[0, 0, 0, 1, 0], [0, 1, 0, 0, 0]],
    )
    np.testing.assert_array_equal(served([["31/12/9999"]], stored(data.schema)), data.train.x[1:2])


NOW = datetime.date.today().year


@pytest.mark.parametrize("span", [(-71, -71), (-75, -20), (-95, 0), (-3, 12)])
def test_years_of_two_digits_lie_together_and_in_the_past_if_they_can(tmp_path, span):
    years = [*range(NOW + span[0], NOW + span[1] + 1)] * 2
    data, dates = dates_read(tmp_path, [f"25/03/{year % 100:02}" for year in years])
    assert [date.year for date in dates] == years
    later = [[f"25/03/{(years[-1] + 1) % 100:02}"], [f"25/03/{years[-1] + 1}"]]
    np.testing.assert_array_equal(*served(later, stored(data.schema)))


@pytest.mark.parametrize("years", [(NOW + 2, NOW + 5), (NOW - 70, NOW - 2), range(1, 32)])
def test_years_of_two_digits_that_could_be_others_are_a_question(tmp_path, years):
    with pytest.raises(InputError, match="a year of either century, or the year first; write dates as"):
        dates_read(tmp_path, [f"25/03/{year % 100:02}" for year in years])


def test_table_whose_second_column_is_a_time_is_no_libsvm(tmp_path):
    path = write(tmp_path / "data.tsv", "label\tat\n" + "".join(f"{i % 2}\t{i % 24}:30\n" for i in ROWS))
    assert read(path).train.x[:2, 0].tolist() == [0.5, 1.5]


def test_schema_of_release_c275ff5_prepares_rows_as_it_did(tmp_path):
    day = {"position": 1, "kind": "date", "fill": 100.0, "offset": 100.0, "style": "%d/%m/%y"}
    code = {"position": 2, "kind": "category", "categories": ["7", "x"]}
    plain = {"shape": [7], "columns": ["zip", "day", "code", "label"], "label_column": 3, "width": 4}
    schema = InputSchema.from_plain(plain | {"features": [{"position": 0}, day, code]})
    path = table(
        tmp_path, made("zip day code label", lambda i: ("00007", "01/02/55", "007", ("01", "001", "02")[i % 3]))
    )
    data = load.for_job(Job(data=path, test_data=path), like=schema)
    days = (datetime.date(2055, 2, 1) - datetime.date(1970, 1, 1)).days
    assert (data.classes, data.train.x[0, [0, 1, 5, 6]].tolist()) == (("1", "2"), [7, days - 100, 1, 0])


def test_text_dates_and_gaps_become_features_and_the_log_says_so(tmp_path, caplog):
    rows = [[*row, f"note {i}" if i else "notes", i * i] for i, row in enumerate(MIXED)]
    with caplog.at_level(logging.INFO):
        data = read(table(tmp_path, rows), drop_columns="-1")
    days = (datetime.date(2024, 6, 6) - datetime.date(1970, 1, 1)).days
    # lima, oslo; false, true; days, day of the year, weekday, hour; age, and whether it is missing
    expected = [0, 0, 1, 0, days - data.schema.features[2].offset, days % 365.2425, 3, 0, 3, 1]
    np.testing.assert_allclose(data.train.x[5], expected, rtol=1e-6)
    for words in ("the label is 'label'", "'town' (2), 'member' (2)", "date: 'joined'", "marked, in 'age'"):
        assert words in caplog.text
    assert "left out: 'notes' (text that is nearly all different), '0' (--drop-columns)" in caplog.text
    assert data.understood()[0] == "2 classes: 0 (20), 1 (20)"


def test_preparation_sees_only_training_rows_and_takes_raw_rows_after_json(tmp_path):
    table(tmp_path, MIXED, "train.csv")
    table(tmp_path, [MIXED[0], [1, "Pune", True, "2030-01-01", 1000]], "test.csv")
    data = read(tmp_path, test_data=None)
    schema = stored(data.schema)
    assert (schema, schema.features[0].categories, schema.features[3].fill) == (data.schema, ("lima", "oslo"), 3)
    row = {"AGE": 1000, "town": "Pune", "member": True, "joined": "2030-01-01"}
    for rows in (row, [["Pune", 1, "2030-01-01", 1000]]):
        np.testing.assert_array_equal(served(rows, schema), data.test.x)
    assert data.test.x[0, :4].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"input": np.full((1, 200_000), "a", object)}, "has 200000 columns, expected 3"),
        ({"a": np.zeros(200_000), "b": np.zeros(200_000)}, "200,000 samples, expected 1 to 65,536"),
        ({"a": np.zeros((1, 200_000)), "b": np.zeros(1)}, "a row has no 'a'"),
    ],
)
def test_callers_table_of_the_wrong_size_is_refused_before_its_cells_are_copied(tmp_path, given, cause):
    schema = read(table(tmp_path, made("a b label", lambda i: (i / 2, i / 4, i % 2)))).schema
    tracemalloc.start()
    with pytest.raises(InputError, match=cause):
        raw.prepared(given, [raw.Spec("x", (2,), "float32")], schema)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000


def test_held_out_rows_do_not_shape_the_preparation(tmp_path):
    rows = made("label town", lambda i: (i % 2, f"t{i % 3}"))
    held = dataset.held_out(40, 0)[1][0]
    rows[1 + held] = (0, "only here")
    assert read(table(tmp_path, rows), test_data=None).schema.features[0].categories == ("t0", "t1", "t2")


def test_parquet_and_xlsx_read_as_the_same_csv_does(tmp_path):
    pyarrow.parquet.write_table(pa.table(list(zip(*MIXED[1:], strict=True)), MIXED[0]), tmp_path / "data.parquet")
    with xlsxwriter.Workbook(tmp_path / "data.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("empty")
        book.add_worksheet("cover").write_column(0, 0, ["Sales", "exported in March"])
        sheet = book.add_worksheet()
        for number, row in enumerate([["Members"], [], *MIXED]):
            sheet.write_row(number, 1, row)
    expected = read(table(tmp_path, MIXED)).signature
    assert [read(tmp_path / f"data.{kind}").signature for kind in ("parquet", "xlsx")] == [expected] * 2


def test_what_a_late_block_shows_changes_how_the_whole_column_is_read(tmp_path, monkeypatch):
    rows = [["label", "day", "size", "code"]] + [[i % 2, f"{1 + i // 20}/2/2024", i, i % 3] for i in range(400)]
    rows += [["other", "1/3/2024", 2**24 + 1, f"K{i % 2}"] for i in range(50)]
    expected = read(path := table(tmp_path, rows))
    monkeypatch.setattr(spool, "BLOCK_BYTES", 300)
    assert (read(path).signature, expected.classes) == (expected.signature, ("0", "1", "other"))
    rows[300][2] = "12 kg"
    with pytest.raises(InputError, match="line 301, column 'size': '12 kg'"):
        read(table(tmp_path, rows))


def test_long_whole_numbers_stay_distinct_and_labels_may_begin_like_comments(tmp_path):
    path = table(tmp_path, made("label stamp", lambda i: (("#ff0000", "none")[i % 2], 1_700_000_000 + i)))
    built_in, own = read(path, model="mlp"), read(path, model="own.py:build")
    assert (built_in.classes, built_in.train.x.dtype, len(np.unique(built_in.train.x))) == (
        ("#ff0000", "none"),
        "f4",
        40,
    )
    assert own.train.x[39, 0] == 1_700_000_039


def test_test_file_without_labels_or_with_a_new_class_does_not_stop_the_job(tmp_path, caplog):
    table(tmp_path, made("label a", lambda i: ("xy"[i % 2], i / 2)), "train.csv")
    table(tmp_path, [["label", "a"], ["X", 1], ["y", 2], ["zed", 3]], "test.csv")
    data = read(tmp_path, test_data=None)
    assert (data.test.y.tolist(), data.unknown, "they count as wrong" in caplog.text) == ([1], 2, True)
    table(tmp_path, [["a", "b"], [1, 2]], "test.csv")
    table(tmp_path, made("label a b", lambda i: ("xy"[i % 2], i / 2, 1)), "train.csv")
    data = read(tmp_path, test_data=None)
    assert (data.is_held_out, len(data.test)) == (True, 8)
    assert load.inputs(str(tmp_path / "test.csv"), data.schema)[0][1].tolist() == [[1, 2]]


def test_job_of_the_first_release_reads_its_table_as_it_did(tmp_path):
    path = table(tmp_path, made("visits id outcome", lambda i: (i % 5, i, i % 2)))
    released = InputSchema.from_plain(
        {"shape": [2], "columns": ["visits", "id", "outcome"], "label_column": 0, "first_index": 1}
    )
    data = load.for_job(Job(data=path, test_data=path), like=released)
    assert (len(data.classes), data.train.x[39].tolist(), data.schema) == (5, [39, 1], released)


def endless(path, start, block, count):
    packed = gzip.compress(block, 9)
    path.write_bytes(gzip.compress(start) + packed * count)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("line.csv", lambda p: p.write_bytes(b"1,2\n0," + b"7" * (33 << 20)), "a line of over 33,554,432"),
        ("line.libsvm", lambda p: endless(p, b"1 1:1\n0 ", b"1:1 " * (1 << 18), 9000), "a line of over"),
        (
            "blank.csv.gz",
            lambda p: endless(p, b"1,2\n" * 99, b"0," + b" " * (1 << 20) + b"3\n", 9000),
            "unpack to over 200",
        ),
        ("idx.gz", lambda p: endless(p, b"\0\0\x08\x02\x01\0\0\0\0\0\4\0", bytes(1 << 20), 9000), "unpack to over 200"),
        ("index.libsvm", lambda p: p.write_text("1 1:1\n0 2147483646:1\n"), "line 2: it has the index 2,147,483,646"),
    ],
)
def test_input_without_end_is_refused_within_a_cap(tmp_path, name, spoil, cause):
    spoil(tmp_path / name)
    flags = ("--model=sparse", "--data", tmp_path / name)
    assert_one_line(capped("ps-daemon", *flags, f"--cluster-spec={free_address()}"), 2, cause)


def test_archive_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(load.files.limits, "UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", bytes(1 << 20))
    with pytest.raises(InputError, match="unpack to over 200 times"):
        read(tmp_path / "data.zip")
