from clusterconsole.widgets.base import units


def test_an_age_fits_its_column():
    assert [units.age(hours * 3600) for hours in (9.5, 12.5, 47.5)] == ["9h30m", "12h", "1d23h"]
    assert max(len(units.age(seconds)) for seconds in range(0, 400 * 86_400, 1999)) == 5
