"""A web page gives the text that a person sees in it, and what cannot be had is named."""

import random
import re
from pathlib import Path

import pytest

import kvgraft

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
