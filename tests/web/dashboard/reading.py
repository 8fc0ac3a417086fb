"""What a page says, without a browser."""

import html
import re


def text_of(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def link(response, label):
    """The address behind the first link that starts with this text, if there is one."""
    found = re.search(rf'href="([^"]*)"[^>]*>(?:<(?:span|i|/i)\b[^>]*>)*{label}', response.text)
    return found and response.url.join(html.unescape(found[1]))
