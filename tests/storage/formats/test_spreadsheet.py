import csv

from facts import entry, entry_for_tile, scope


def test_no_csv_cell_can_become_a_formula(db, tmp_path):
    config = {"=a": "+1+1", "b": " @SUM(A1)", "c": "x;=1", "d": "\t=1", "e": "one\n-two", "shift": -1}
    db.add([entry(1, scope=scope(kernel='=HYPERLINK("x")', device='Größe, "2"'), config=config)])
    db.export(tmp_path / "winners.csv")
    with (tmp_path / "winners.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row.pop("config.shift"), row["time_us"], row["device"]) == ("-1", "10.0", 'Größe, "2"')
    assert row["kernel"] == '\'=HYPERLINK("x")'
    parts = [part for cell in [*row, *row.values()] for line in cell.splitlines() for part in line.split(";")]
    assert not [part for part in parts if part.strip().startswith(("=", "+", "-", "@"))]


def test_winners_that_differ_only_in_conditions_or_gradients_say_so(db, tmp_path):
    def exported():
        db.export(tmp_path / "winners.csv")
        with (tmp_path / "winners.csv").open(encoding="utf-8-sig", newline="") as file:
            return {row["config.BLOCK"]: row for row in csv.DictReader(file)}

    db.add([entry(1)])
    assert not {"conditions", "backward"} & exported()["1"].keys()
    db.add([entry(2, scope=scope(conditions={"MODE": "fast"})), entry(3, backward=["x", "w"])])
    found = {block: (row["conditions"], row["backward"]) for block, row in exported().items()}
    assert found == {"1": ("", ""), "2": ("MODE: fast", ""), "3": ("", "x, w")}


def test_winners_for_two_assumed_values_each_have_a_row_that_names_its_own(db, tmp_path):
    db.add([entry_for_tile(1, "16"), entry_for_tile(2, "32")])
    db.export(tmp_path / "winners.csv")
    rows = csv.DictReader((tmp_path / "winners.csv").read_text("utf-8-sig").splitlines())
    assert {row["config.BLOCK"]: row["conditions"] for row in rows} == {"1": "$TILE: 16", "2": "$TILE: 32"}
