"""The length of a PDF, which bounds its tokens as its size in bytes does not."""

from io import BytesIO

from tenuto.messages import Attachment
from tenuto.models.backend import per_object


@per_object
def count_pages(pdf: Attachment) -> int | None:
    """The number of pages, or None if the file cannot be read."""
    from pypdf import PdfReader

    try:
        return len(PdfReader(BytesIO(pdf.data)).pages) or None
    except Exception:  # A damaged file can raise anything, and a provider may still read it.
        return None
