"""A document gives the text that a person sees in it, and what cannot be had is named."""

import random
import re
import sys
import zipfile
from pathlib import Path

import fpdf
import pytest

import kvgraft
from kvgraft_worker.base.limited_process import LimitedProcess
from kvgraft_worker.library.pages import documents
from tests.support.documents import paragraph, run, write_pdf, write_word


@pytest.fixture(scope="module")
def helper():
    with LimitedProcess() as process:
        yield process


@pytest.fixture
def read(helper):
    def text_and_gaps(path, encoding=None):
        found = documents.read(Path(path).absolute(), encoding, helper)
        return "\n\n".join(section.text for section in found.sections), "; ".join(found.gaps)

    return text_and_gaps


def cell(words, settings=""):
    return f"<w:tc><w:tcPr>{settings}</w:tcPr>{paragraph(run(words))}</w:tc>"


def row(*cells, settings=""):
    return f"<w:tr><w:trPr>{settings}</w:trPr>{''.join(cells)}</w:tr>"


def grid(*rows):
    return f"<w:tbl>{''.join(rows)}</w:tbl>"


def drawing(hidden):
    placing = "http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing"
    shapes = "http://schemas.microsoft.com/office/word/2010/wordprocessingShape"
    box = f'<wsp xmlns="{shapes}"><txbx><w:txbxContent>{paragraph(run("Boxed"))}</w:txbxContent></txbx></wsp>'
    anchor = f'<anchor xmlns="{placing}"><docPr hidden="{hidden}"/>{box}</anchor>'
    return f"<w:r><w:drawing>{anchor}</w:drawing></w:r>"


def style(name, settings="", *, kind="character", more=""):
    return f'<w:style w:type="{kind}" w:styleId="{name}">{more}<w:rPr>{settings}</w:rPr></w:style>'


def level(number, kind, label, start=1):
    looks = f'<w:start w:val="{start}"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{label}"/>'
    return f'<w:lvl w:ilvl="{number}">{looks}</w:lvl>'


def numbering(*levels):
    instance = '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    return f'<w:abstractNum w:abstractNumId="0">{"".join(levels)}</w:abstractNum>{instance}'


def item(words, depth=0, more=""):
    return paragraph(
        f'<w:pPr><w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="1"/></w:numPr>{more}</w:pPr>', words
    )


def field(*instructions, result=""):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{each}"/></w:r>' for each in ("begin", "separate", "end")
    )
    code = "".join(f"<w:r><w:instrText>{each}</w:instrText></w:r>" for each in instructions)
    return begin + code + (separate + run(result) if result else "") + end


def term(words, settings=""):
    return f"<m:r><w:rPr>{settings}</w:rPr><m:t>{words}</m:t></m:r>"


def equation(*parts):
    return paragraph(run("So "), f"<m:oMath>{''.join(parts)}</m:oMath>")


def root(content):
    """A square root whose sign has a tracked deletion."""
    return f"<m:rad><m:radPr><m:ctrlPr><w:del/></m:ctrlPr></m:radPr><m:deg/><m:e>{content}</m:e></m:rad>"


CLAUSES = numbering(level(0, "decimal", "%1."), level(1, "decimal", "%1.%2"))
RAISED, LOWERED = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
HIDDEN, STYLED = "<w:vanish/>", '<w:rStyle w:val="S"/>'
MERGE_START = '<w:vMerge w:val="restart"/>'
NOTE = '<w:r><w:footnoteReference w:id="7"/></w:r>'
HALF = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
DELETED = "<w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
TEXT_BOX = (
    f"<v:shape><v:textbox><w:txbxContent>{paragraph(run('Boxed'))}</w:txbxContent></v:textbox></v:shape>"
)

WORD_FILES = {
    "a superscript": (paragraph(run("10"), run("6", RAISED), run("5")), {}, "10^6^5"),
    "a superscript in two runs": (paragraph(run("10"), run("-", RAISED), run("12", RAISED)), {}, "10^-12^"),
    "a subscript": (paragraph(run("101"), run("2", LOWERED)), {}, "101_2_"),
    "raised text": (paragraph(run("10"), run("6", '<w:position w:val="8"/>')), {}, "10^6^"),
    "a superscript by an inherited style": (
        paragraph(run("10"), run("6", STYLED)),
        {"styles": style("Base", RAISED) + style("S", more='<w:basedOn w:val="Base"/>')},
        "10^6^",
    ),
    "a moved sentence": (
        paragraph(
            f"<w:moveFrom>{run('Go. ')}</w:moveFrom>", run("Stay."), f"<w:moveTo>{run(' Go.')}</w:moveTo>"
        ),
        {},
        "Stay. Go.",
    ),
    "a tracked replacement": (paragraph(DELETED, f"<w:ins>{run('new')}</w:ins>"), {}, "new"),
    "struck text": (paragraph(run("5", "<w:strike/>"), run("0", "<w:strike/>"), run("40")), {}, "~~50~~40"),
    "an equation": (paragraph(run("Take 3"), f"<m:oMath>{HALF}</m:oMath>"), {}, r"Take 3$\frac{1}{2}$"),
    "a footnote": (
        paragraph(run("41,250"), NOTE) + paragraph(run("Next.")),
        {"footnotes": f'<w:footnote w:id="7">{paragraph(run("In m"), run("2", RAISED))}</w:footnote>'},
        "41,250[^1]\n\n[^1]: In m^2^\n\nNext.",
    ),
    "an endnote": (
        paragraph(run("9"), NOTE.replace("foot", "end")),
        {"endnotes": f'<w:endnote w:id="7">{paragraph(run("Net."))}</w:endnote>'},
        "9[^i]\n\n[^i]: Net.",
    ),
    "a footnote after an endnote": (
        paragraph(run("a"), NOTE.replace("foot", "end"), run(" b"), NOTE),
        {
            "footnotes": f'<w:footnote w:id="7">{paragraph(run("Foot."))}</w:footnote>',
            "endnotes": f'<w:endnote w:id="7">{paragraph(run("End."))}</w:endnote>',
        },
        "a[^i] b[^1]\n\n[^i]: End.\n\n[^1]: Foot.",
    ),
    "small cents": (paragraph(run("$19", '<w:sz w:val="48"/>'), run("9"), run("9")), {}, "$19 99"),
    "a hidden text box": (
        paragraph(run("a"), f"<w:r><w:pict>{TEXT_BOX}</w:pict></w:r>").replace(
            "<v:shape>", '<v:shape style="width:9pt;visibility: hidden">'
        ),
        {},
        "a",
    ),
    "a drawn text box": (paragraph(run("a"), drawing(hidden=0)), {}, "a\n\nBoxed"),
    "a hidden drawn text box": (paragraph(run("a"), drawing(hidden=1)), {}, "a"),
    "a deleted cell": (grid(row(cell("1"), cell("2", "<w:cellDel/>"), cell("3"))), {}, "| 1 |  | 3 |"),
    "a row that is not hidden": (
        grid(row(cell("1"), cell("2"), settings='<w:hidden w:val="0"/>')),
        {},
        "| 1 | 2 |",
    ),
    "a deleted row that starts a merged cell": (
        grid(
            row(cell("North", MERGE_START), cell("1")),
            row(cell("South", MERGE_START), cell("2"), settings="<w:del/>"),
            row(cell("", "<w:vMerge/>"), cell("3")),
        ),
        {},
        "| North | 1 |\n|  | 3 |",
    ),
    "hidden text": (paragraph(run("a"), run("secret", HIDDEN), run("b", '<w:vanish w:val="0"/>')), {}, "ab"),
    "a hidden style": (paragraph(run("a"), run("secret", STYLED)), {"styles": style("S", HIDDEN)}, "a"),
    "a hidden paragraph style": (
        paragraph(run("a")) + paragraph('<w:pPr><w:pStyle w:val="S"/></w:pPr>', run("secret")),
        {"styles": style("S", HIDDEN, kind="paragraph")},
        "a",
    ),
    "a hidden footnote": (
        paragraph(run("a"), NOTE.replace("<w:r>", f"<w:r><w:rPr>{HIDDEN}</w:rPr>")),
        {"footnotes": f'<w:footnote w:id="7">{paragraph(run("secret"))}</w:footnote>'},
        "a",
    ),
    "a relationship to NULL": (paragraph(run("Sound.")), {"links": {"image": "NULL"}}, "Sound."),
    "a non-breaking hyphen": (paragraph(run("10"), "<w:r><w:noBreakHyphen/></w:r>", run("20")), {}, "10-20"),
    "a field and a content control": (
        paragraph(
            f'<w:fldSimple w:instr="REF a">{run("six")}</w:fldSimple>',
            f"<w:sdt><w:sdtContent>{run(' weeks')}</w:sdtContent></w:sdt>",
        ),
        {},
        "six weeks",
    ),
    "ruby": (
        paragraph(
            f"<w:r><w:ruby><w:rt>{run('かん')}</w:rt><w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>"
        ),
        {},
        "漢",
    ),
    "a text box": (paragraph(run("a"), f"<w:r><w:pict>{TEXT_BOX}</w:pict></w:r>"), {}, "a\n\nBoxed"),
    "a header and a page number": (
        paragraph(run("a")),
        {
            "header": paragraph(run("Draft")),
            "footer": paragraph(run("- "), field("PAGE", result="1"), run(" -")),
        },
        "a\n\nHeaders and footers\n\nDraft",
    ),
    "a header that is a number, and a footer with more than its page": (
        paragraph(run("a")),
        {
            "header": paragraph(run("2024")),
            "footer": paragraph(run("Rev 7, page "), field("PAGE", result="1")),
        },
        "a\n\nHeaders and footers\n\n2024\n\nRev 7, page 1",
    ),
    "tracked edits around an equation's terms": (
        equation(term("x="), f"<w:del>{term(2)}</w:del><w:ins>{term(3)}</w:ins>"),
        {},
        "So $x=3$",
    ),
    "tracked edits inside an equation's terms": (
        equation(term("x="), "<m:r><w:del><m:t>2</m:t></w:del></m:r><m:r><w:ins><m:t>3</m:t></w:ins></m:r>"),
        {},
        "So $x=3$",
    ),
    "a deleted root": (equation(term("x"), root(f"<w:del>{term(2)}</w:del>")), {}, "So $x$"),
    "a hidden term": (equation(term("x"), term("+2", HIDDEN)), {}, "So $x$"),
    "a clause after a plain paragraph": (
        item(run("a")) + item(run("b"), 1) + paragraph(run("Note.")) + item(run("c"), 1) + item(run("d")),
        {"numbering": CLAUSES},
        "1. a\n  1.1 b\n\nNote.\n\n  1.2 c\n\n2. d",
    ),
    "clauses that a tracked deletion joins": (
        item(run("a "), more="<w:rPr><w:del/></w:rPr>") + item(run("b")) + item(run("c")),
        {"numbering": CLAUSES},
        "1. a b\n2. c",
    ),
    "a hidden clause": (
        item(run("a")) + item(run("b", HIDDEN), more=f"<w:rPr>{HIDDEN}</w:rPr>") + item(run("c")),
        {"numbering": CLAUSES},
        "1. a\n2. c",
    ),
    "a list that starts again": (
        item(run("a")) + item(run("b")).replace('numId w:val="1"', 'numId w:val="2"'),
        {
            "numbering": CLAUSES + '<w:num w:numId="2"><w:abstractNumId w:val="0"/>'
            '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>'
        },
        "1. a\n\n7. b",
    ),
    "digits in the Symbol font": (paragraph(run("5+1", '<w:rFonts w:ascii="Symbol"/>')), {}, "5+1"),
    "merged cells": (
        "<w:tbl><w:tr>"
        + cell("A", '<w:vMerge w:val="restart"/>')
        + cell("B", '<w:gridSpan w:val="2"/>')
        + f"</w:tr><w:tr>{cell('', '<w:vMerge/>')}{cell('')}{cell('2')}</w:tr></w:tbl>",
        {},
        "| A | B | B |\n| A |  | 2 |",
    ),
    "clause numbers": (
        item(run("a")) + item(DELETED, more="<w:rPr><w:del/></w:rPr>") + item(run("b")) + item(run("c"), 1),
        {"numbering": numbering(level(0, "upperRoman", "%1.", 8), level(1, "lowerLetter", "%2.", 27))},
        "VIII. a\nIX. b\n  aa. c",
    ),
    "a clause whose style has its level": (
        item(run("a")) + paragraph('<w:pPr><w:pStyle w:val="S"/></w:pPr>', run("b")),
        {
            "numbering": numbering(level(0, "decimal", "%1."), level(1, "decimal", "%1.%2")),
            "styles": style(
                "S",
                kind="paragraph",
                more='<w:pPr><w:numPr><w:ilvl w:val="1"/><w:numId w:val="1"/></w:numPr></w:pPr>',
            ),
        },
        "1. a\n  1.1 b",
    ),
    "bold text and signs": (paragraph(run("a_b "), run("2*3", "<w:b/>"), run(" &lt;c>")), {}, "a_b 2*3 <c>"),
}


@pytest.mark.parametrize("case", WORD_FILES)
def test_a_word_file_reads_as_it_is_shown(read, case):
    body, parts, shown = WORD_FILES[case]
    assert read(write_word("a.docx", body, **parts)) == (shown, "")


@pytest.mark.parametrize(
    ("part", "gap"),
    [
        ('<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>', "1 of its characters could not be read"),
        (run("m", '<w:rFonts w:ascii="Symbol"/>'), "1 of its characters could not be read"),
        ('<w:r><w:commentReference w:id="1"/></w:r>', "comments are left out"),
        ("<w:r><w:object/></w:r>", "embedded objects are left out"),
        ("<w:r><w:pict><v:imagedata/></w:pict></w:r>", "pictures are left out"),
        (f"<w:future>{run('m')}</w:future>", "some of its text is in parts that could not be read"),
    ],
)
def test_what_is_not_read_of_a_word_file_is_named(read, part, gap):
    words, gaps = read(write_word("a.docx", paragraph(run("5 "), part, run("g"))))
    assert gaps == gap and words.replace("\ufffd", "") == "5 g"


@pytest.mark.parametrize(
    "drawn_field", [field(" E", r"Q \f(1,2)"), r'<w:fldSimple w:instr="eq \f(1,2)"/>', field("SYMBOL 180")]
)
def test_a_field_that_word_draws_is_named_and_keeps_its_neighbours_apart(read, drawn_field):
    words, gaps = read(write_word("a.docx", paragraph(run("3"), drawn_field, run("4"))))
    assert words == "3\ufffd4" and "fields that Word draws itself" in gaps


def test_a_row_that_is_marked_as_hidden_is_left_out_and_named(read):
    body = grid(row(cell("a"), cell("b")), row(cell("1"), cell("2"), settings="<w:hidden/>"))
    assert read(write_word("a.docx", body)) == (
        "| a | b |",
        "a table's row that is marked as hidden is left out",
    )


@pytest.mark.parametrize(
    "setting", ['<w:numStart w:val="5"/>', '<w:numFmt w:val="chicago"/>', '<w:numRestart w:val="eachPage"/>']
)
def test_footnotes_that_word_numbers_otherwise_are_named(read, setting):
    section = f"<w:sectPr><w:footnotePr>{setting}</w:footnotePr></w:sectPr>"
    notes = f'<w:footnote w:id="7">{paragraph(run("Net."))}</w:footnote>'
    assert (
        "other numbers" in read(write_word("a.docx", paragraph(run("a"), NOTE) + section, footnotes=notes))[1]
    )
    assert read(write_word("a.docx", paragraph(run("a")) + section)) == ("a", "")


DOUBTFUL_WORD_FILES = {
    "keeps a sign whose deletion is tracked": (equation(root(term(2))), {}),
    "is plain in an equation": (equation(term(10), term(6, RAISED)), {}),
    "could not be read": (equation(term(10), run("6")), {}),
    "1 of its characters": (
        paragraph(run("5"), run("³", STYLED)),
        {"styles": style("S", '<w:rFonts w:hAnsi="Symbol"/>')},
    ),
    "loses its rows": (
        f"<w:tbl><w:tr><w:tc><w:tbl><w:tr>{cell('1')}</w:tr></w:tbl></w:tc></w:tr></w:tbl>",
        {},
    ),
    "skips a level": (item(run("a"), 1), {"numbering": CLAUSES}),
    "continues another": (
        item(run("a")) + item(run("b")).replace('numId w:val="1"', 'numId w:val="2"'),
        {"numbering": CLAUSES + '<w:num w:numId="2"><w:abstractNumId w:val="0"/></w:num>'},
    ),
    "format ordinal": (item(run("a")), {"numbering": numbering(level(0, "ordinal", "%1"))}),
    "labels are left out": (item(run("a")), {"numbering": numbering(level(0, "none", "Note"))}),
    "shows no numbers": (item(run("a")), {"numbering": numbering(level(0, "decimal", ""))}),
}


@pytest.mark.parametrize("gap", DOUBTFUL_WORD_FILES)
def test_what_may_be_misread_in_a_word_file_is_named(read, gap):
    body, parts = DOUBTFUL_WORD_FILES[gap]
    assert gap in read(write_word("a.docx", body, **parts))[1]


@pytest.mark.parametrize(
    ("part", "gap"),
    [
        ("word/1.xml", ""),
        ("customXml/item1.xml", ""),
        ("word/header1.xml", "its part 'word/header1.xml' is damaged"),
    ],
)
def test_an_empty_part_is_named_only_if_the_file_uses_it(read, part, gap):
    write_word("a.docx", paragraph(run("a")), links={"header": "header1.xml"})
    with zipfile.ZipFile("a.docx", "a") as packed:
        packed.writestr(part, "")
    assert read("a.docx") == ("a", gap)


def drawn(*pieces, matrix="1 0 0 1"):
    """Each piece of a line is its text, its size and how far it is raised."""
    shown = " ".join(f"/F {size} Tf {rise} Ts ({words}) Tj" for words, size, rise in pieces)
    return f"BT {matrix} 300 300 Tm {shown} ET"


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


def test_no_format_joins_a_number_to_its_superscript(read):
    chance = random.Random(26)
    for _ in range(15):
        base, power = str(chance.randrange(10**6)), str(chance.randrange(100))
        size = chance.uniform(6, 30)
        small = (power, size * chance.uniform(0.5, 0.85), size * chance.uniform(0.2, 0.55))
        Path("a.html").write_text(f"{base}<sup>{power}</sup>")
        write_word("a.docx", paragraph(run(base), *(run(digit, RAISED) for digit in power)))
        write_pdf("a.pdf", drawn((base, size, 0), small))
        assert {read(name) for name in ("a.html", "a.docx", "a.pdf")} == {(f"{base}^{power}^", "")}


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


NORTH = "<table><tr><td rowspan=2>North<td>1"
TEX = "<annotation encoding=application/x-tex>10^6</annotation>"


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        (
            "<table><tr><th>Land<th>Town<th>Tax<tr><td rowspan=2>Peru<td>Lima<td>5<tr><td>Ica<td>7</table>",
            "| Land | Town | Tax |\n| Peru | Lima | 5 |\n| Peru | Ica | 7 |",
        ),
        (
            "<table><caption>Rates</caption><tr><td colspan=2>10<sup>6</sup><td><tr><td><td>1<br>2<td>a|b",
            "Rates\n| 10^6^ | 10^6^ |  |\n|  | 1 2 | a\\|b |",
        ),
        ("<table><tr><td><h1>Rates</h1><table><tr><td>1<td>2</table></table>", "# Rates\n\n| 1 | 2 |"),
        ("a<p style='DISPLAY : None'>secret<b>secret</b></p>", "a"),
        ("<style>.x, #y b {display: none}</style>a<i class=x>secret</i><i id=y><b>secret</b></i>", "a"),
        ("<style>p {display: none} .on {display: block}</style><p>secret<p class=on>a", "a"),
        ("<style media=print>p {display: none}</style><p>a", "a"),
        ("<p style=visibility:hidden>secret<b style=visibility:visible>a</b>", "a"),
        (
            "a<p hidden=true>secret</p><dialog>secret</dialog><input type=hidden value=secret><!-- no -->",
            "a",
        ),
        ("<style>.c1 {vertical-align: super}</style>10<span class=c1>6</span>", "10^6^"),
        ("<div style=display:flex><span>1</span><span>2</span></div><button>3</button>4", "1 2\n\n3 4"),
        (
            "Name<input value=Zoe><input type=checkbox checked><select><option>a<option selected>b",
            "Name Zoe [x] b",
        ),
        (f"<math><semantics><msup><mn>10</mn><mn>6</mn></msup>{TEX}</semantics></math>", "$10^6$"),
        ("<ol start=4><li>a_b <b>2*3</b><li><del>50</del>40</ol>", "4. a_b 2*3\n5. ~~50~~40"),
        (
            "<table><tr><td><h3>Plan</h3><td><h3>Price</h3><tr><td>Basic<td>5<tr><td><td>9</table>",
            "| Plan | Price |\n| Basic | 5 |\n|  | 9 |",
        ),
        ("<table role=presentation><tr><td>a<td>b<tr><td><td>2</table>", "| a | b |\n|  | 2 |"),
        ("<table><td><blockquote>4</blockquote><td><ul><li>5</ul><td><p><u>6</u><br>7", "| 4 | • 5 | 6 7 |"),
        ("<div role=row><span role=cell>1</span><span role=cell>2</span></div>", "1 2"),
        ("10<span style='position:relative;top:-.5em;font-size:75%'>6</span>", "10^6^"),
        ("10<span style='vertical-align:4px;font-size:smaller'>6</span>", "10^6^"),
        ("10<small style=vertical-align:top>6</small>", "10^6^"),
        ("10<span style=font-variant-position:sub>2</span>", "10_2_"),
        ("10<span style=\"font-feature-settings:'sups'\">6</span>", "10^6^"),
        ("10<span style='display:inline-block;transform:translateY(-5px)'>6</span>", "10 6"),
        ("<svg><text>10<tspan baseline-shift=super>6</tspan></text><metadata>no</metadata></svg>", "10^6^"),
        ("<code>10<sup>6</sup></code><pre>2<sup>8</sup></pre>", "10^6^\n\n```\n2^8^\n```"),
        ("<span style=text-decoration:line-through>50</span>40", "~~50~~40"),
        ("<style>p {text-decoration: red line-through}</style><p>50 <b>net</b>", "~~50 net~~"),
        ("<style>@layer base {.x {display: none}}</style>a<p class=x>secret", "a"),
        ("<style>@media screen, print {.x {display: none}}</style>a<p class=x>secret", "a"),
        ("<style>@supports (color: red) {.x {display: none}}</style>a<p class=x>secret", "a"),
        ("<style>div {.x {display: none}}</style><div>a<p class=x>secret", "a"),
        ("<style>.x {background: url(a;b/*); display: none}</style>a<p class=x>secret", "a"),
        ("<style>.x::before, .x:hover {display: none}</style><p class=x>a", "a"),
        ("<kbd>Ctrl</kbd><kbd>K</kbd>", "CtrlK"),
        ("<p hidden style=display:block>a", "a"),
        ("<body style=background:#000><p style=color:white>a", "a"),
        ("<header>Acme</header><nav>Call <a href=x>us</a></nav><footer>Fee 5", "Acme\n\nCall us\n\nFee 5"),
        ("<ol><li value=5>a<li hidden>x<li>b</ol>", "5. a\n6. b"),
        ("<ol style=list-style:none><li>(a) one</ol>", "- (a) one"),
        ("<ul style=list-style:none><li>a<ol><li>b</ol></ul>", "- a\n  1. b"),
        ("co&shy;op<noframes><p>no</p></noframes><noscript> <b>only</b></noscript>", "coop only"),
        (f"{NORTH}<tr hidden><td>2<tr><td>South<td>3", "| North | 1 |\n| South | 3 |"),
        (f"{NORTH}<tr style=display:none><td>2<tr><td>South<td>3", "| North | 1 |\n| South | 3 |"),
        (f"{NORTH}<tr hidden><td>2<tr><td>3", "| North | 1 |\n| North | 3 |"),
        (f"{NORTH}<tr hidden><tr><td>South<td>3", "| North | 1 |\n| South | 3 |"),
        ("<table><tr><th>a<th>b<tr hidden><td rowspan=2>x<td>1<tr><td>2", "| a | b |\n|  | 2 |"),
        ("<table><tr><th>a<th>b<tr><td hidden><b hidden>1</b><i>1</i><td>2", "| a | b |\n|  | 2 |"),
        ("<table><tr><th hidden>a<th>b<th>c<tr><td hidden>1<td>2<td>3", "| b | c |\n| 2 | 3 |"),
        (
            "<table><col span=2><col style=visibility:collapse><tr><th>a<th>b<th>secret<th>d"
            "<tr><td>1<td colspan=2>2<td>4",
            "| a | b | d |\n| 1 | 2 | 4 |",
        ),
        ("<table><colgroup style=visibility:collapse><col></colgroup><tr><td>secret<td><h2>a</h2>", "| a |"),
        ("$19<small>99</small> $19<small>.99</small> <big>19</big>99", "$19 99 $19.99 19 99"),
        ("19<span style=font-size:60%>99</span> <b style=font-size:x-large>19</b>99", "19 99 19 99"),
        ("1<span style=font-size:15px>0</span> S<small>MALL</small> 1<b>0</b>", "10 SMALL 10"),
        ("a<sup>1</sup><sup>2</sup> b<sup><a href=x>1</a><a href=y>2</a></sup>", "a^1^^2^ b^1^^2^"),
        ("10<sup>-</sup><sup>6</sup> 10<sup>1<b>2</b></sup>", "10^-6^ 10^12^"),
        ("<s>50</s><s>40</s>30", "~~50~~~~40~~30"),
        ("<p>para" * 600, "\n\n".join(["para"] * 600)),
    ],
    ids=lambda text: text[:40],
)
def test_a_web_page_reads_as_it_is_shown(read, page, shown):
    Path("a.html").write_text(page)
    assert read("a.html") == (shown, "")


@pytest.mark.parametrize(
    ("label", "encoding", "words"),
    [
        ("<meta charset=iso-8859-1>", "cp1252", "5 € “net”"),
        ("<meta http-equiv=Content-Type content='text/html; charset=us-ascii'>", "cp1252", "5 €"),
        ("<meta charset=utf-16>", "utf-8", "5 €"),
        ("<meta charset=iso-8859-1>", "utf-8-sig", "5 €"),
        ("<meta charset=utf-8>", "utf-16", "5 €"),
        ("<meta charset=gb2312>", "gbk", "朱镕基"),
        ("<meta charset=shift_jis>", "cp932", "①就業規則"),
        ("<meta charset=no-such>", "utf-8", "5 €"),
        ("<?xml version='1.0' encoding='koi8-r'?>", "koi8-r", "привет"),
        ("", "utf-8", "5 €"),
    ],
)
def test_a_web_page_is_decoded_as_a_browser_decodes_it(read, label, encoding, words):
    Path("a.html").write_text(f"{label}<p>{words}", encoding)
    assert read("a.html") == (words, "")


def test_no_tag_leaks_into_a_web_page_s_text(read):
    tags = "a b blockquote code del em h2 i kbd li mark p pre q s samp strong sub sup table tt u ul var"
    chance = random.Random(26)

    def content(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(["x", "1", ".", " ", "<br>"])
        tag = chance.choice(tags.split())
        start = "<table><td>" if tag == "table" else f"<{tag}>"
        return "".join(f"{start}{content(depth - 1)}</{tag}>" for _ in range(chance.randint(1, 2)))

    for _ in range(10):
        Path("a.html").write_text("".join(f"<div>x{content(4)}x</div>" for _ in range(60)))
        assert not re.findall("<.{,20}|&#?\\w+;", read("a.html")[0])


def test_a_web_page_with_no_label_is_not_guessed_at(read):
    Path("a.html").write_text("<p>привет", "cp1251")
    with pytest.raises(kvgraft.InvalidInput, match="--encoding"):
        read("a.html")
    assert read("a.html", "cp1251") == ("привет", "")


def test_an_empty_element_of_xhtml_does_not_swallow_the_page(read):
    Path("a.xhtml").write_text('<html><head><title/><script src="a"/></head><body><p>a</p></body></html>')
    assert read("a.xhtml") == ("a", "")


@pytest.mark.parametrize(
    ("page", "gap"),
    [
        (b"a<img src=chart.png>", "pictures"),
        (b"a<iframe src=b.html></iframe>", "frames"),
        (b"<ol type=a><li>a", "lettered"),
        (b"<ol><li type=i>a", "lettered"),
        (b"<ol style=list-style:lower-alpha><li>a", "lettered"),
        (b"<style>h2::before {content: counter(clause)}</style><h2>a</h2>", "its CSS adds"),
        (rb"<style>i::before {content: '\2212'}</style><i>5</i>", "its CSS adds"),
        (b"<nav><a href=x>106</a> | <a href=y>Home</a></nav>a", "menus of links"),
        (b"a<p style=opacity:0>106", "transparent"),
        (b"a<p style=font-size:0>106", "no size"),
        (b"a<p style='position:absolute;left:-9999px'>106", "off the screen"),
        (b"a<p style=color:#fff>b", "colour or clipping"),
        (b"a<p style='position:absolute;clip:rect(0,0,0,0)'>b", "colour or clipping"),
        (b"<style>@media (max-width: 40em) {p {display: none}}</style><p>a", "by conditions"),
        (b"<style>@media (min-width: 9em) {p {text-decoration: line-through}}</style><p>a", "by conditions"),
        (
            b"<style>@layer a, b; @layer b {p {display: none}} @layer a {p {display: block}}</style><p>a",
            "by conditions",
        ),
        (b"<p style=display:grid><i>a</i><i>b</i><i></i><i>2</i>", "another column"),
        (b"<p style=display:flex><i>a</i><i>b</i><p style=display:flex><i></i><i>2</i>", "another column"),
        (b"<table><tr><th>a<tr><td><table><tr><td>1</table></table>", "loses its rows"),
        (b"<table><tr><td rowspan=2>a<td>1<tr hidden><td>2<tr><td>b<td>3<tr><td>c", "hidden rows or cells"),
        (b"5 <font face=Symbol>m</font>g", "1 of its characters"),
        (b"5 <i style='font: 12pt Symbol'>m</i>g", "1 of its characters"),
        (b"<math><msup><mn>10</mn><mn>6</mn></msup></math>", "MathML"),
        (b"<meta charset=utf-8>caf\xe9", "1 of its characters"),
        ("<meta charset=latin1>café".encode(), "looks like UTF-8"),
        (b"<div id=app></div><script>draw()</script>", "unless a script runs"),
    ],
)
def test_what_is_not_read_of_a_web_page_is_named(read, page, gap):
    Path("a.html").write_bytes(page)
    words, gaps = read("a.html")
    assert gap in gaps and "106" not in words


def test_no_file_is_indexed_with_its_markup_when_the_extra_is_missing(monkeypatch):
    Path("missing").mkdir()
    for library in ("anydoc", "lxml", "pypdfium2"):
        Path(f"missing/{library}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setattr(sys, "path", [str(Path("missing").absolute()), *sys.path])
    Path("a.html").write_text("<p>Plain <b>words</b>")
    Path("a.rtf").write_text(r"{\rtf1\ansi Plain \b words}")
    with LimitedProcess() as process:
        assert documents.read(Path("a.html"), None, process).sections[0].text == "Plain words"
        for path in (write_word("a.docx", paragraph(run("a"))), write_pdf("a.pdf", table("a"))):
            with pytest.raises(kvgraft.InvalidInput, match=r"install kvgraft with \[documents\]"):
                documents.read(path, None, process)
    with pytest.raises(kvgraft.InvalidInput, match=r"save it as a \.docx"):
        documents.read(Path("a.rtf"), None)
