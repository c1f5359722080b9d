import pytest

from vstream.storage.urls import display, join, scrub, split


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:8/a/b.tar?sig=1&x=/y", "https://host:8/a/b.tar"),
        ("HTTPS://token@host/a", "HTTPS://host/a"),
        ("https://host?sig=a@b", "https://host"),
        ("s3://key:secret@bucket/a?versionId=3", "s3://bucket/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("/data/what?/a@b.tar", "/data/what?/a@b.tar"),
    ],
)
def test_display_hides_credentials_and_nothing_else(url, shown):
    assert display(url) == shown


@pytest.mark.parametrize(
    ("folder", "path", "joined"),
    [
        ("https://h/set/?sig=a%2Fb/", "s 1#.tar", "https://h/set/s%201%23.tar?sig=a%2Fb/"),
        ("https://h/set/?sig=1", "", "https://h/set?sig=1"),
        ("https://h/set?sig=1", "https://other/a.tar", "https://other/a.tar"),
        ("s3://bucket", "a b.tar", "s3://bucket/a b.tar"),
        ("s3://bucket/set", "/data/a.tar", "/data/a.tar"),
        ("/data/set", "s3://bucket/a.tar", "s3://bucket/a.tar"),
        ("file:///data/set", "a.tar", "/data/set/a.tar"),
    ],
)
def test_join(folder, path, joined):
    assert join(folder, path) == joined


def test_split_leaves_the_query_with_the_folder():
    assert split("https://h/set/vstream.json?s=a/b") == ("https://h/set?s=a/b", "vstream.json")


def test_scrub_removes_each_kind_of_secret():
    options = {"headers": {"Authorization": "Bearer tok3n"}, "endpoint_url": "http://s3.test"}
    text = "http://s3.test refused tok3n, passw0rd, si/gned and https://a:b@cdn/x?other=zzz."
    cleaned = scrub(text, "https://me:passw0rd@h/a?sig=si%2Fgned", options)
    assert cleaned == "http://s3.test refused ***, ***, *** and https://cdn/x"
