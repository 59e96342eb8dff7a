"""A Word file gives the text that a person sees in it, and what cannot be had is named."""

import zipfile

import pytest

from tests.support.documents import LOWERED, RAISED, paragraph, run, write_word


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
