"""Runs each tutorial, and keeps small copies of its pictures: python docs/pictures.py"""

import contextlib
import re
import tempfile
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parent

for page in sorted(DOCS.glob("tutorials/*.md")):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(blocks), {})
        for picture in Path().glob("*.png"):
            with Image.open(picture) as image:
                small = image.convert("RGB").reduce(2).quantize(method=Image.Quantize.MAXCOVERAGE)
            small.save(DOCS / "images" / picture.name, optimize=True)
