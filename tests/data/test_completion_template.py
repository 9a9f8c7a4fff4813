"""`--completion_template` makes the reference from a table's columns."""

import json

import pytest
from files import write_lines

from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.between_splits import linked_rows
from visp_trl.errors import UserError

ROWS = [{"prompt": "Read A.", "Shop": 'Le "Café"', "total": 9.5}, {"prompt": "Read B.", "Shop": "Bob's", "total": None}]


@pytest.fixture
def read(tmp_path):
    return lambda template: read_examples(write_lines(tmp_path / "t.jsonl", ROWS), completion_template=template)


def test_a_field_is_a_cells_text_or_its_json(read):
    written = [json.loads(row["text"]) for row in read('{{"shop": {shop:json}, "total": {total:json}}}')]
    assert written == [{"shop": 'Le "Café"', "total": 9.5}, {"shop": "Bob's", "total": None}]
    assert [row["text"] for row in read("At {Shop}.")] == ['At Le "Café".', "At Bob's."]


def test_equal_texts_that_it_makes_link_no_rows(read):
    rows = [row | {"text": "The total of this receipt is 9.50 in all."} for row in read("{Shop}")]
    assert len(set(linked_rows(rows))) == 2


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("{total}", "line 2: `total` is empty"),
        ("{totl}", "no `totl` column.*total"),
        ('{"total": {total}}', "double a brace"),
        ("total", "has no field"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(read, template, why):
    with pytest.raises(UserError, match=why):
        read(template)
