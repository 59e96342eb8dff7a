"""Small Word files and PDFs, written out by hand so that a test can put anything in them."""

import zipfile
from pathlib import Path

_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
_NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    f'xmlns:m="{_OFFICE}/math" xmlns:r="{_OFFICE}/relationships" xmlns:v="urn:schemas-microsoft-com:vml"'
)
RAISED = '<w:vertAlign w:val="superscript"/>'
LOWERED = '<w:vertAlign w:val="subscript"/>'


def run(words, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{words}</w:t></w:r>'


def paragraph(*parts):
    return f"<w:p>{''.join(parts)}</w:p>"


def _relationships(targets):
    listed = "".join(
        f'<Relationship Id="{kind}" Type="{_OFFICE}/relationships/{kind}" Target="{target}"/>'
        for kind, target in targets.items()
    )
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{listed}</Relationships>'


def write_word(path, body, *, links=None, **parts):
    """Write a .docx. Each other part is given by its kind, such as `styles` or `footnotes`."""
    targets = {kind: f"{kind}.xml" for kind in parts} | (links or {})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("_rels/.rels", _relationships({"officeDocument": "word/document.xml"}))
        packed.writestr("word/_rels/document.xml.rels", _relationships(targets))
        for kind, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            tag = {"header": "hdr", "footer": "ftr"}.get(kind, kind)
            packed.writestr(f"word/{kind}.xml", f"<w:{tag} {_NAMESPACES}>{content}</w:{tag}>")
    return Path(path)


def drawn(*pieces, matrix="1 0 0 1"):
    """Each piece of a line is its text, its size and how far it is raised."""
    shown = " ".join(f"/F {size} Tf {rise} Ts ({words}) Tj" for words, size, rise in pieces)
    return f"BT {matrix} 300 300 Tm {shown} ET"


def write_pdf(path, content, *annotations):
    """Write a PDF of one page. `/F` is Helvetica, and the annotations are its form's fields too."""
    references = " ".join(f"{number} 0 R" for number in range(5, 5 + len(annotations)))
    objects = (
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{references}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 600]/Contents 4 0 R/Annots[{references}]"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
        *(f"<</Type/Annot/Rect[9 9 99 29]/P 3 0 R{annotation}>>" for annotation in annotations),
    )
    listed = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    Path(path).write_text(f"%PDF-1.4\n{listed}trailer\n<</Root 1 0 R>>\n%%EOF")
    return Path(path)
