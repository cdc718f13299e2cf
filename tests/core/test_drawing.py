from xml.etree import ElementTree

from fusewright import lang as fl


def test_a_table_has_the_first_mode_down():
    assert fl.Layout((2, (2, 3)), (1, (12, 2))).table().splitlines() == [
        "(2,(2,3)):(1,(12,2))",
        "     0  1  2  3  4  5",
        "  +------------------",
        "0 |  0 12  2 14  4 16",
        "1 |  1 13  3 15  5 17",
    ]
    assert fl.Layout(3, 2).table().splitlines()[-1] == "0 | 0 2 4"


def test_a_picture_has_a_cell_for_each_swizzled_offset():
    layout = fl.composition(fl.Swizzle(2, 0, 2), fl.row_major(3, 4))
    picture = ElementTree.fromstring(layout._repr_svg_())
    labels = [int(each.text) for each in picture if each.get("fill") == "black"]
    assert labels == [0, 1, 2, 3, 5, 4, 7, 6, 10, 11, 8, 9]
    assert len(picture.findall("{*}rect")) == 12


def test_a_notebook_gets_text_for_a_huge_layout():
    assert fl.row_major(4096, 4096)._repr_svg_() is None
