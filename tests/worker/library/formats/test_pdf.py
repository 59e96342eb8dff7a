"""A PDF gives the text that a person sees in it, and what cannot be had is named."""

import random
import re

import fpdf
import pytest

from tests.support.documents import drawn, write_pdf


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (drawn(("41,250", 12, 0), ("2", 7, 4), (" in all", 12, 0)), "41,250^2^ in all"),
        (drawn(("10", 12, 0), ("-", 7, 4), ("6", 7, 4), matrix="0 1 -1 0"), "10^-6^"),
        (drawn(("10", 1, 0), ("6", 0.6, 0.4), matrix="12 0 0 12"), "10^6^"),
        (drawn(("10", 12, 0), ("6", 12, 4)), "10^6^"),
        (drawn(("101", 12, 0), ("2", 7, -2)), "101_2_"),
        (drawn(("2", 7, 4), ("2020 estimate", 12, 0)), "^2^2020 estimate"),
        (drawn(("19", 40, 0), ("99", 12, 18)), "19 99"),
        (drawn(("41", 12, 0), ("250 S", 12, 0), ("MALL", 9, 0)), "41250 SMALL"),
        (drawn(("Seen", 12, 0)) + " BT 700 300 Td (Cropped) Tj ET", "Seen"),
    ],
)
def test_digits_in_a_pdf_stay_apart_just_when_they_are_shown_apart(read, content, shown):
    assert read(write_pdf("a.pdf", content)) == (shown, "")


def test_a_filled_form_gives_its_values(read):
    appearance = "/AP<</N<</Yes 4 0 R/Off 4 0 R>>>>"
    labels = "Name: Agreed: Smoker: Member: Land: Days:"
    filled = write_pdf(
        "a.pdf",
        drawn((labels, 12, 0)),
        "/Subtype/Widget/FT/Tx/T(f1)/TU(Name)/V<FEFF005A006F00EB>",
        "/Subtype/Widget/FT/Tx/T(Empty)",
        "/Subtype/Widget/FT/Tx/T(Hidden)/V(secret)/F 2",
        f"/Subtype/Widget/FT/Btn/T(Agreed)/V/Yes/AS/Yes{appearance}",
        f"/Subtype/Widget/FT/Btn/T(Smoker)/V/Off/AS/Off{appearance}",
        f"/Subtype/Widget/FT/Btn/Ff 32768/T(Member)/V/Yes/AS/Yes{appearance}",
        "/Subtype/Widget/FT/Ch/Ff 131072/T(Land)/Opt[[(1)(Peru)][(2)(Chad)]]/V(2)",
        "/Subtype/Widget/FT/Ch/Ff 2097152/T(Days)/Opt[(Mon)(Tue)(Wed)]/V[(Mon)(Wed)]",
        "/Subtype/FreeText/Contents(Typed on top)",
    )
    values = "Name: Zoë\nAgreed: [x]\nSmoker: [ ]\nMember: Yes\nLand: Chad\nDays: Mon, Wed\nTyped on top"
    assert read(filled) == (f"{labels}\n{values}", "")


def test_a_value_whose_field_has_no_telling_name_is_named(read):
    filled = write_pdf("a.pdf", drawn(("Income:", 12, 0)), "/Subtype/Widget/FT/Tx/T(f1_02)/V(900)")
    assert read(filled) == (
        "Income:\nf1_02: 900",
        "a form's values are not tied to their printed labels (page 1)",
    )


@pytest.mark.parametrize(("state", "is_named"), [("0", True), ("Choice1", True), ("Widowed", False)])
def test_a_radio_button_whose_state_is_only_a_code_is_named(read, state, is_named):
    button = f"/Subtype/Widget/FT/Btn/Ff 32768/T(Status)/V/{state}/AS/{state}/AP<</N<</{state} 4 0 R>>>>"
    words, gaps = read(write_pdf("a.pdf", drawn(("Status: Single Widowed 0", 12, 0)), button))
    assert words.endswith(f"Status: {state}") and ("printed labels" in gaps) == is_named


def test_check_boxes_that_share_a_name_are_named(read):
    box = "/Subtype/Widget/FT/Btn/TU(Married)/T({0})/V/{1}/AS/{1}/AP<</N<</{0} 4 0 R/Off 4 0 R>>>>"
    form = write_pdf("a.pdf", drawn(("Married", 12, 0)), box.format("A", "Off"), box.format("B", "B"))
    assert "printed labels" in read(form)[1]


def table(*rows):
    places = ((100 * x, 500 - 20 * y, words) for y, row in enumerate(rows) for x, words in enumerate(row, 1))
    return " ".join(f"BT /F 12 Tf {x} {y} Td ({words}) Tj ET" for x, y, words in places if words)


def placed(*pieces):
    return " ".join(f"BT /F 12 Tf {x} {y} Td ({words}) Tj ET" for x, y, words in pieces)


def test_a_full_table_in_a_pdf_is_read_row_by_row(read):
    assert read(write_pdf("a.pdf", table("abc", "123"))) == ("a b c\n1 2 3", "")


@pytest.mark.parametrize("alignment", ["LEFT", "CENTER", "RIGHT"])
def test_an_empty_cell_that_shifts_a_value_in_a_pdf_is_named(read, alignment):
    chance = random.Random(alignment)
    for _ in range(15):
        columns = chance.randint(2, 7)
        rows = [[str(chance.randrange(10 ** chance.randint(1, 5))) for _ in range(columns)] for _ in range(4)]
        for has_empty_cell in (False, True):
            if has_empty_cell:
                chance.choice(rows)[chance.randrange(columns - 1)] = ""
            document = fpdf.FPDF()
            document.set_font("helvetica")
            document.add_page()
            with document.table(text_align=alignment) as written:
                for row in rows:
                    written.row(row)
            document.output("a.pdf")
            words, gaps = read("a.pdf")
            assert words == "\n".join(" ".join(filter(None, row)) for row in rows)
            assert ("another column" in gaps) if has_empty_cell else not gaps, rows


@pytest.mark.parametrize(
    ("first", "second"), [("a well-", "known fact"), ("pages 10-", "20 only"), ("inter-", "national")]
)
def test_a_hyphen_at_the_end_of_a_line_stays(read, first, second):
    content = placed((100, 500, first), (100, 486, second))
    assert read(write_pdf("a.pdf", content)) == (f"{first}\n{second}", "")


@pytest.mark.parametrize(
    ("font", "shown", "is_named"),
    [
        ("Type1/BaseFont/Symbol", "5 \N{MICRO SIGN}", False),
        ("TrueType/BaseFont/SymbolMT/Encoding/WinAnsiEncoding", "5 m", True),
        ("TrueType/BaseFont/ABCDEF+Wingdings-Regular/Encoding/WinAnsiEncoding", "5 m", True),
    ],
)
def test_a_font_of_symbols_in_a_pdf_is_decoded_or_named(read, font, shown, is_named):
    path = write_pdf("a.pdf", table(["5 m"]))
    path.write_text(path.read_text().replace("Type1/BaseFont/Helvetica", font))
    words, gaps = read(path)
    assert words == shown and ("a font does not say" in gaps) == is_named


PRICE = placed((100, 400, "Price 990"))
COVER = "q 1 g 90 390 200 30 re f Q"


@pytest.mark.parametrize("page", ["", "/Rotate 90", "/Rotate 180/CropBox[50 200 400 580]"])
@pytest.mark.parametrize(
    ("content", "is_seen"),
    [
        (f"q 0 0 10 10 re W n {PRICE} Q", False),
        (f"q 0 0 130 600 re W n {PRICE} Q", False),
        (f"q 0 0 m 600 0 l 0 900 l W n {PRICE} Q", True),
        (f"{PRICE} {COVER}", False),
        (f"{COVER} {PRICE}", True),
        (f"{PRICE} 144 390 30 30 re f", False),
        (f"{PRICE} {COVER} {placed((100, 400, 'Costs 1234'))}", False),
        (f"{PRICE} BT /F 60 Tf 0.9 g 90 390 Td (DRAFT) Tj ET", True),
        (f"1 0 0 rg 90 390 200 30 re f {PRICE}", False),
        (f"1 0 0 rg 90 390 200 30 re f 0 0.5 0 rg {PRICE}", True),
        (f"0.995 g {PRICE}", False),
        (f"0.85 g {PRICE}", True),
        (f"/OC /Off BDC {PRICE} EMC", False),
        (f"/OC /On BDC {PRICE} EMC", True),
    ],
)
def test_text_that_leaves_no_ink_in_a_pdf_is_named(read, content, is_seen, page):
    path = write_pdf("a.pdf", f"{placed((100, 500, 'Offer'))} {content}")
    layers = "".join(f"{number} 0 obj\n<</Type/OCG/Name({number})>>\nendobj\n" for number in (8, 9))
    path.write_text(
        path.read_text()
        .replace("/Catalog", "/Catalog/OCProperties<</OCGs[8 0 R 9 0 R]/D<</OFF[9 0 R]>>>>")
        .replace("/Resources<<", f"{page}/Resources<</Properties<</On 8 0 R/Off 9 0 R>>")
        .replace("trailer", f"{layers}trailer")
    )
    words, gaps = read(path)
    assert "990" in words and ("invisible text" not in gaps) == is_seen


UNEVEN = r"a table's rows do not line up.* \(page 1\)"


@pytest.mark.parametrize(
    ("content", "annotations", "gap"),
    [
        (table("abc", ["1", "", "3"]), [], UNEVEN),
        (table("abc", ["", "", "3"]), [], UNEVEN),
        (table(["", "b", "c"], "12"), [], UNEVEN),
        (table("abc", "1", ["", "2", "3"]), [], UNEVEN),
        (table("ab", "", "", ["", "2"]), [], UNEVEN),
        ("BT /F 12 Tf 9 500 Td [(a)-5000(b)-5000(c)]TJ 0 -20 Td [(1)-10500(3)]TJ ET", [], UNEVEN),
        (table("a", "1", "3") + " " + table(["", "b"], "", ["", "4"]), [], ".*not read row by row.*"),
        (table(["50"]) + " 100 504 m 114 504 l S", [], "text with a line through it.*"),
        (table(["50"]) + " 100 498 m 114 498 l S", [], ""),
        ("3 Tr " + table("a"), [], "invisible text.*"),
        ("1 g " + table("a"), [], "invisible text.*"),
        ("0 0 600 600 re f 1 g " + table("a"), [], ""),
        (table("a"), ["/Subtype/Text/Contents(Wrong!)"], r"comments.* are left out \(page 1\)"),
        (table("a"), ["/Subtype/FreeText/Contents(Old)/OC<</Type/OCG>>"], ".*its layer may be hidden.*"),
        (table("a") + " BI /W 1/H 1/BPC 8/CS/G ID x EI", [], r"pictures are left out \(page 1\)"),
        (table([r"a\001"]), [], "a font does not say.*; 1 of its characters could not be read"),
    ],
)
def test_what_is_not_read_of_a_pdf_is_named(read, content, annotations, gap):
    assert re.fullmatch(gap, read(write_pdf("a.pdf", content, *annotations))[1])
